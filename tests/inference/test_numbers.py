"""`numeric_match` and `math`: one value in many spellings, and what only looks like it."""

import concurrent.futures
import json
import random
import time
from decimal import Decimal

import pytest

from determined_llm.evaluation.metrics import MetricSet, check_reference, row_score
from determined_llm.utils.errors import UserError

BOTH = pytest.mark.parametrize("metric", ["numeric_match", "math"])


@BOTH
@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        (r"\boxed{4.2e17}", r"\boxed{4.2e20}", 0),
        ("8e-6", "2e-6", 0),
        ("0.00000012", "0.00000013", 0),
        (r"\boxed{7.5 \times 10^{-4}}", "0.00075", 1),
        ("It is 7.5 \u00d7 10⁻⁴ metres.", "7.5E-4", 1),
        ("0.000001", "1e-06", 1),
        ("That leaves -$25.", "25", 0),
        ("That leaves $-25.", "-25", 1),
        (r"\boxed{-\$25}", "-25", 1),
        ("It is \u221225 degrees.", "-25", 1),
        ("It is negative 25.", "-25", 1),
        ("答案是-25。", "-25", 1),
        ("Total:\n- 25", "25", 1),
        (r"\boxed{2\frac{1}{4}}", "2.25", 1),
        (r"\boxed{2\frac{1}{4}}", "5.25", 0),
        (r"\boxed{-2\tfrac14}", "-9/4", 1),
        ("Add 2 1/4 cups.", "2.25", 1),
        ("Add 2¼ cups.", "2.25", 1),
        (r"\boxed{\frac58}", "58", 0),
        (r"\boxed{\frac58}", ".625", 1),
        (r"\boxed{0.1\overline{6}}", "1/6", 1),
        (r"\boxed{40,\!320}", "40320", 1),
        (r"$40\,320$", "40,320", 1),
        ("About $2.5 million.", "2500000", 1),
        (r"\boxed{2.5\text{ million}}", "2.5", 0),
        ("It costs 12k.", "12", 0),
        (r"\boxed{3}", r"\boxed{3^{2}}", 0),
        (r"\boxed{2^{6}}", r"\boxed{2^{7}}", 0),
        (r"\boxed{2^{-99}}", r"\boxed{2^{-98}}", 0),
        ("It is 2**6.", "64", 1),
        (r"\boxed{4\pi}", "4", 0),
        ("It is 4π.", "4", 0),
        (r"It is 2\sqrt{3}.", "3", 0),
        (r"It is 2\sqrt{3}.", "2", 0),
        ("It is sqrt(3).", "3", 0),
        (r"It is $\frac{\pi}{2}$.", "2", 0),
        (r"\boxed{4x}", "4", 0),
        (r"\boxed{4!}", "4", 0),
        (r"\boxed{x > 4}", "4", 0),
        ("It is x^2.", "2", 0),
        ("It is x - 2.", "2", 0),
        (r"\boxed{(2, 9)}", "2", 0),
        ("The point is (2, 9).", "9", 0),
        (r"\boxed{2} or \boxed{9}", "9", 0),
        ("#### 2 or 9", "2", 0),
        ("We meet at 4:30.", "30", 0),
        (r"\boxed{2 + 6 = 8}", "8", 1),
        (r"\boxed{x = -8}", "-8", 1),
        ("So 2 * 4 = 8 pens are left.", "2 + 6 = 8", 1),
        ("The volume is 27 cm^3.", "27", 1),
        ("The area is 27 m².", "27", 1),
        (r"\boxed{27 \text{ cm}^2}", "27 square cm", 1),
        (r"\boxed{27\,\mathrm{m/s^2}}", "27", 1),
        ("It is 27°C.", "27", 1),
        (r"\boxed{27^\circ}", "27", 1),
        ("She earns $27/day!", "27", 1),
        ("She drives 27 km/h.", "27", 1),
        ("It is a 27-day trip.", "27", 1),
        ("The answer is 27!", "27", 1),
        ("It makes 27 grams of CO2.", "27", 1),
        ("It is **27**.", "First 3, then 9. The answer is: 27", 1),
        ("<answer>27</answer>", "27", 1),
        (r"\boxed{\textbf{27}}, as step 3 shows.", "27", 1),
        ("It rose by 20%.", "20", 1),
        (r"\boxed{20\%}", "0.2", 1),
        ("0.2%", "20%", 0),
        ("Answer:18", "18", 1),
        ('{"answer":18}', "18", 1),
        ('{"answer": "18"}', "19", 0),
        ("Result -> 18", "18", 1),
        ("| Total | -18 |", "-18", 1),
        (r"$\approx 3.14$", "3.14", 1),
        ("50 percent", "50%", 1),
        ("0.5 percent", "50%", 0),
        (r"\boxed{50 \text{ percent}}", "0.5", 1),
        (r"\boxed{x >= 5}", "5", 0),
        (r"\boxed{x != 5}", "5", 0),
        (r"\boxed{|-5|}", "-5", 0),
        (r"\boxed{\left| -5 \right|}", "-5", 0),
        ("It is |-5|.", "-5", 0),
        ("| -5 | + | 3 |", "3", 0),
        ("|-5| = 5", "5", 1),
        ("-(-5)", "-5", 0),
        ("5!", "5", 0),
        ("It is $5!$.", "5", 0),
        ("It is 5 factorial.", "5", 0),
        ("It costs $5!", "5", 1),
        ("27", "The answer is 27!", 1),
        ("5万", "5", 0),
        ("答案是5万元。", "50000", 1),
        (r"\boxed{5\text{千万}}", "50000000", 1),
        ("5千克", "5", 1),
        ("5万3千", "3000", 0),
        ("5万三千", "50000", 0),
        ("2 and a half", "2", 0),
        ("2 and a half", "2.5", 1),
        (r"\boxed{2 \text{ and a half}}", "2.5", 1),
        ("2 and three quarters", "2.75", 1),
        ("2 and a half million", "2500000", 1),
        ("2 dozen and a half", "30", 1),
        ("2 thirds", "2/3", 1),
        ("She has 3 quarters.", "3", 1),
        ("2 dozen", "2", 0),
        (r"\boxed{2 \text{ dozen eggs}}", "24", 1),
        ("5 lakh", "5", 0),
        ("Rs. 5 Lakhs", "500000", 1),
        ("5 hundred", "5", 0),
        ("5 hundred thousand", "500000", 1),
        ("5 hundred and 20", "20", 0),
        ("#### 5 hundred and 20", "500", 0),
        ("5 hundred twenty", "500", 0),
        ("5 squared", "25", 1),
        ("(-2)^2", "4", 1),
        ("(-2)^2", "-4", 0),
        ("(-2)**2", "2", 0),
        ("(-2)**2", "4", 1),
        ("-(-2)^2", "-4", 1),
        (r"\boxed{(-2)^{3}}", "-8", 1),
        ("3(-2)^2", "4", 0),
        ("1/0", "0", 0),
        ("I do not know.", "0", 0),
    ],
)
def test_numbers_as_people_and_latex_write_them(metric, answer, reference, score):
    assert MetricSet([metric])([answer], [reference]) == {metric: score}
    assert row_score(metric, answer, reference) == score


@pytest.mark.parametrize(
    "reference",
    [
        *(r"2\sqrt{3}", r"\boxed{(2, 9)}", r"4\pi", "2 or 9", "x = 2, y = 9", "2, 2", "blue", " "),
        *("2 + 9", "#### 2, 9", "It is near 6, or maybe 7.", "4:30", "1.2.3", "2,5", "1/0", "2x"),
        *("5!", "#### 5!", "It is $5!$.", "|-5|", "The answer is |-5|."),
    ],
)
def test_a_reference_that_is_not_one_number_is_refused(reference):
    with pytest.raises(UserError, match=r"reference of row 2 is not one number .* `math`"):
        MetricSet(["numeric_match"])(["1", "1"], ["1", reference])


@pytest.mark.parametrize(
    ("answer", "reference", "score"),
    [
        (r"\boxed{2\sqrt{3}}", r"2\sqrt{3}", 1),
        (r"\boxed{3}", r"2\sqrt{3}", 0),
        (r"So it is $2\sqrt{3}$.", r"\sqrt{12}", 1),
        ("So it is 2√3 metres.", r"$\sqrt{12}$", 1),
        (r"\boxed{(2, 9)}", r"\boxed{(2, 8)}", 0),
        ("The point is (2, 9).", "(2,9)", 1),
        (r"\boxed{(9, 2)}", "(2, 9)", 0),
        (r"\boxed{[0.5, \infty)}", r"\left[\frac12, \infty\right)", 1),
        (r"\boxed{2} and \boxed{9}", "9, 2", 1),
        ("The roots are $2$ and $9$.", r"\{9, 2\}", 1),
        (r"\boxed{x^2 + 2x + 1}", "(x + 1)^2", 1),
        (r"\boxed{0.1x}", "x/10", 1),
        (r"\boxed{x^2/3}", r"\frac{x^2}{3}", 1),
        (r"\boxed{x + 2t}", "x + 2", 0),
        (r"\boxed{\frac{1}{2a}}", "1/(2a)", 1),
        (r"\boxed{4m^2}", "4m^3", 0),
        (r"\boxed{2k}", "k + k", 1),
        (r"\boxed{2\sqrt{3} \text{ cm}^2}", r"\sqrt{12}", 1),
        (r"\boxed{yx}", "xy", 1),
        (r"\frac{R}{r}", r"\frac{r}{R}", 0),
        (r"\boxed{M+m}", "2m", 0),
        (r"\boxed{M+m}", "m + M", 1),
        (r"\boxed{R}", "r", 0),
        (r"\boxed{R_1}", "r_1", 0),
        (r"\boxed{\Omega}", r"\omega", 0),
        (r"\boxed{\Gamma}", r"\gamma", 0),
        (r"\boxed{(A, a)}", "(a, A)", 0),
        (r"\boxed{\text{(B)}}", "b", 1),
        (r"\boxed{A}", "b", 0),
        (r"\boxed{\text{monday}}", r"\text{Monday}", 1),
        (r"\boxed{Yes}", r"\text{yes}", 1),
        (r"\boxed{|-5|}", "5", 1),
        (r"\boxed{5!}", "120", 1),
        (r"\boxed{5h}", "5", 0),
        (r"\boxed{(-∞, 5)}", "5", 0),
        ("The answer is 5, which took 3 steps.", "3", 0),
        (r"\boxed{5} \boxed{6}", "6", 0),
        (r"\boxed{5} \boxed{6}", "5, 6", 1),
        (r"\boxed{5} was wrong. It is \boxed{6}", "6", 1),
        (r"\boxed{\frac{\pi}{10^{20}}}", r"\frac{\pi}{10^{21}}", 0),
        (r"\boxed{(3e-8, 1)}", "(0.00000003, 1)", 1),
        (r"\boxed{(4e-8, 1)}", "(0.00000003, 1)", 0),
        (r"The answer is $\pi/2$, which took 3 steps.", r"\frac{\pi}{2}", 1),
        (r"\boxed{\text{Monday}}", r"\text{Monday}", 1),
        (r"\boxed{\sqrt{16}}", "#### 4", 1),
        (
            r"\boxed{\begin{pmatrix} 0.5 \\ 2 \end{pmatrix}}",
            r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}",
            1,
        ),
    ],
)
def test_math_compares_expressions(answer, reference, score):
    assert MetricSet(["math"])([answer], [reference]) == {"math": score}


@pytest.mark.parametrize("reference", ["blue", "I cannot say.", r"\boxed{}"])
def test_math_refuses_a_reference_without_mathematics(reference):
    with pytest.raises(UserError, match="reference of line 4 holds no mathematics"):
        check_reference("math", reference, "line 4")


def test_math_works_on_any_thread():
    pairs = [(rf"\sqrt{{{4 * n}}}", rf"{2 + n % 2}\sqrt{{{n}}}") for n in range(2, 8)]
    with concurrent.futures.ThreadPoolExecutor(3) as threads:
        assert list(threads.map(lambda pair: row_score("math", *pair), pairs)) == [1, 0] * 3


@pytest.mark.slow
def test_math_gives_up_on_an_endless_computation_off_the_main_thread():
    with concurrent.futures.ThreadPoolExecutor(1) as threads:
        assert threads.submit(row_score, "math", r"\boxed{9^{9^{9^{9}}}}", "7").result(50) == 0
    assert row_score("math", r"\sqrt{49}", "7") == 1


@pytest.mark.parametrize(
    "answer", ["1e999999999", "9^{999999999}", "7" * 9000, "{" * 3000, "1," * 3000, "#" * 9000]
)
def test_a_runaway_answer_scores_0_at_once(answer):
    began = time.process_time()
    assert row_score("numeric_match", answer, "7") == 0
    assert time.process_time() - began < 2


def spellings(value: Decimal) -> list[str]:
    """Python's own formatting writes them, so that none comes from the code under test."""
    size, sign = abs(value), "-" if value < 0 else ""
    top, bottom = size.as_integer_ratio()
    digits, tens = f"{size:e}".split("e")
    grouped = f"{size:,f}"
    forms = [f"{size:f}", grouped, f"{size:e}", f"{size:E}", f"{top}/{bottom}", rf"\${grouped}"]
    forms += [grouped.replace(",", mark) for mark in ("{,}", r",\!", r"\,", "\u202f")]
    forms += [rf"{digits} \times 10^{{{int(tens)}}}", rf"{digits}\cdot10^{{{int(tens)}}}"]
    forms += [rf"\frac{{{top}}}{{{bottom}}}", rf"\dfrac{{{3 * top}}}{{{3 * bottom}}}"]
    if top > bottom > 1:
        forms.append(rf"{top // bottom}\frac{{{top % bottom}}}{{{bottom}}}")
    return [sign + form for form in forms]


FRAMES = ["%s", r"\boxed{%s}", "Take 3 from it.\n#### %s", "So the total is %s.", r"It is \(%s\)"]


@BOTH
@pytest.mark.parametrize("seed", range(4))
def test_one_value_in_many_spellings(metric, seed):
    rng = random.Random(seed)

    def written(value):
        return rng.choice(FRAMES) % rng.choice(spellings(value))

    for _ in range(10):
        digits, tens = rng.randrange(1, 10 ** rng.randint(1, 8)), rng.randint(-12, 12)
        value = Decimal(rng.choice([-1, 1]) * digits).scaleb(tens)
        one_digit_more = value + Decimal(1).scaleb(tens + rng.randrange(len(str(digits))))
        others = [-value, value.scaleb(rng.choice([-3, -1, 1, 3])), one_digit_more]
        for spelling in spellings(value):
            answer, reference = rng.choice(FRAMES) % spelling, written(value)
            check_reference(metric, reference, "here")
            assert row_score(metric, answer, reference) == 1, (answer, reference)
            for other in map(written, others):
                assert row_score(metric, answer, other) == 0, (answer, other)


@BOTH
def test_each_gsm8k_solution_matches_its_own_answer_and_no_other(shared_data, metric):
    lines = (shared_data / "gsm8k_test.jsonl").read_text().splitlines()
    solutions = [json.loads(line)["answer"] for line in lines]
    results = [int(solution.rpartition("#### ")[2].replace(",", "")) for solution in solutions]
    metrics = MetricSet([metric])
    assert metrics(solutions, solutions) == {metric: 1}
    assert metrics(solutions, [str(result) for result in results]) == {metric: 1}
    assert metrics(solutions, [str(result + 1) for result in results]) == {metric: 0}


@BOTH
@pytest.mark.parametrize(
    ("answer", "score"),
    [
        ("First we have 12", 0),
        ("First we have 12 eggs, and", 0),
        ("#### 12", 0),
        (r"\boxed{12", 0),
        ("#### 12\nQuestion: How", 1),
        (r"\boxed{12}. To check, 3", 1),
    ],
)
def test_a_cut_answer_earns_only_from_a_mark_that_it_finished(metric, answer, score):
    assert row_score(metric, answer, "12", is_truncated=True) == score
