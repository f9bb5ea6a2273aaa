"""Writes tickets for 24 queues. The wordings are model-written, and the test's are its own."""

import csv
import random
from pathlib import Path

# The last wording of each queue is held out.
WORDINGS = {
    "refund": [
        "I want my money back", "Please refund the payment",
        "Send me a refund for it", "Can I get my money refunded",
    ],
    "late delivery": [
        "My parcel is late", "The delivery is overdue",
        "It still has not been delivered", "The parcel is overdue",
    ],
    "damaged item": [
        "The item arrived broken", "It came with a crack",
        "The product is dented", "My product came broken",
    ],
    "cancel order": [
        "Cancel my order", "Please stop the order",
        "I need to call off my purchase", "Can you cancel the purchase",
    ],
    "password": [
        "I forgot my password", "The password reset fails",
        "I need a new password", "How do I reset a password",
    ],
    "invoice": [
        "Send me the invoice", "I need a receipt for my taxes",
        "The invoice is missing", "Where is my receipt",
    ],
    "address": [
        "I have moved house", "Change my address",
        "The street name is wrong", "Please update the address",
    ],
    "warranty": [
        "Is it under warranty", "How long is the guarantee",
        "I want to claim the warranty", "Does the guarantee cover it",
    ],
    "discount": [
        "My coupon does not work", "The promo code is refused",
        "Is there a discount", "I have a discount code",
    ],
    "stock": [
        "When is it back in stock", "It is sold out",
        "Will you restock it", "Is it still out of stock",
    ],
    "sizing": [
        "Which size should I pick", "It is too small for me",
        "Do you have a size chart", "The size is too large",
    ],
    "newsletter": [
        "Stop sending me emails", "Unsubscribe me",
        "I want to get the newsletter", "Take me off the newsletter",
    ],
    "privacy": [
        "Delete my personal data", "What data do you keep on me",
        "I have a privacy concern", "Who can see my data",
    ],
    "app crash": [
        "The app crashes", "Your app freezes on start",
        "The app will not open", "The mobile app keeps freezing",
    ],
    "gift card": [
        "How do I use a gift card", "My gift voucher is empty",
        "Can I buy a gift card", "Check my gift card balance",
    ],
    "double charge": [
        "I was charged twice", "There are two payments",
        "You billed me two times", "My card was billed twice",
    ],
    "wrong item": [
        "You sent the wrong product", "This is not what I ordered",
        "I got another item", "The wrong item came",
    ],
    "opening hours": [
        "When are you open", "What time do you close",
        "Are you open on Sunday", "What are your hours",
    ],
    "jobs": [
        "Are you hiring", "I want to apply for a job",
        "Where do I send my CV", "Do you have job openings",
    ],
    "wholesale": [
        "I want to buy in bulk", "Do you sell wholesale",
        "We need 500 units", "What is your bulk price",
    ],
    "installation": [
        "How do I set it up", "I need help to install it",
        "The assembly is confusing", "Help me with the setup",
    ],
    "loyalty points": [
        "Where are my points", "How do I earn rewards",
        "My points have expired", "Can I spend my points",
    ],
    "customs": [
        "I was asked for import duty", "It is held at customs",
        "Who pays the tariff", "Will there be customs fees",
    ],
    "praise": [
        "Great service, thank you", "I love your shop",
        "Your team was wonderful", "Thanks for the great help",
    ],
}  # fmt: skip
OPENINGS = ["", "Hi. ", "Hello, team. ", "Good morning. ", "Quick one: "]
ENDINGS = [".", ". Thanks.", ". Order {}.", ". My customer number is {}."]


def write(name: str, each: int, part: slice, rng: random.Random) -> None:
    rows = []
    for queue, wordings in WORDINGS.items():
        for number in range(each):
            options = wordings[part]
            ending = rng.choice(ENDINGS).format(rng.randrange(1000, 10000))
            rows.append([rng.choice(OPENINGS) + options[number % len(options)] + ending, queue])
    rng.shuffle(rows)
    with Path(__file__).with_name(name).open("w", encoding="utf-8", newline="") as stream:
        csv.writer(stream, lineterminator="\n").writerows([["text", "category"], *rows])


if __name__ == "__main__":
    rng = random.Random(0)
    write("train.csv", 12, slice(-1), rng)
    write("test.csv", 4, slice(-1, None), rng)
