# Determined sources this in every container, before the entrypoint. It echoes each command to the
# trial's log, so never put a secret here.

python3 - <<'PYTHON'
import ast
import importlib.metadata
import importlib.util
import json
import os
import re
import site
import subprocess
import sys
import tempfile

PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
UV = "uv==0.14.0"
# uv reads none of pip's settings. These are its flags for those that say where packages come from.
UV_FLAGS = {
    "index-url": "--default-index",
    "extra-index-url": "--index",
    "find-links": "--find-links",
    "trusted-host": "--allow-insecure-host",
}
UNRELATED_SETTINGS = r"break-system.*|disable-pip.*|.*timeout|.*cache-dir|retries|root-user-action"


def refuse(found):
    sys.exit(
        "detllm: error: this image has %s, and determined-llm needs Python 3.11 and torch 2.11 or "
        "later. Set environment.image to pytorch/pytorch:2.13.0-cuda13.0-cudnn9-runtime, or to an "
        "image built from the Dockerfile." % found
    )


def version_of(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def canonical(name):
    return re.sub(r"[-_.]+", "-", name).lower()


def is_older(version, *least):
    return tuple(map(int, re.findall(r"\d+", version))) < least


def parsed(text):
    """Return a requirement, or None if only pip understands it, as with a URL or an option."""
    try:
        from packaging.requirements import Requirement

        requirement = Requirement(text)
    except (ImportError, ValueError):
        return None
    return None if requirement.url else requirement


def has_version(requirement):
    version = version_of(requirement.name)
    return bool(version) and requirement.specifier.contains(version, prereleases=True)


def is_installed(text):
    requirement = parsed(text)
    return bool(requirement) and not requirement.extras and has_version(requirement)


def are_complete(requirements):
    """Return whether the requirements are met, and all of theirs. pip takes seconds to say so."""
    waiting = [(text, [""]) for text in requirements]
    seen = set()
    while waiting:
        text, extras = waiting.pop()
        requirement = parsed(text)
        if not requirement:
            return False
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in extras):
            continue
        if not has_version(requirement):
            return False
        key = (requirement.name, frozenset(requirement.extras))
        if key not in seen:
            seen.add(key)
            for required in importlib.metadata.requires(requirement.name) or []:
                waiting.append((required, ["", *requirement.extras]))
    return True


def pip_settings():
    """Return the settings of `pip install`, from pip's files and variables."""
    listed = subprocess.run(PIP + ["config", "list"], capture_output=True, text=True).stdout
    settings = {}
    for section in ("global", "install", ":env:"):
        for key, value in re.findall(r"^%s\.([^=]+)=(.*)" % section, listed, re.MULTILINE):
            settings[key] = ast.literal_eval(value)
    return settings


def install_with_uv(requirements):
    """Try to install the unmet requirements with uv, which is much quicker than pip.

    It changes no other package that is there. Whatever it leaves undone, pip does or reports.
    """
    if not all(map(parsed, requirements)):
        return
    unmet = [text for text in requirements if not is_installed(text)]
    flags = ["--no-config", "--no-cache", "--index-strategy=unsafe-best-match"]
    variables = dict(os.environ)
    for key, value in pip_settings().items():
        if key in UV_FLAGS:
            flags += ["%s=%s" % (UV_FLAGS[key], each) for each in value.split()]
        elif key == "no-index" and value.lower() in ("1", "true", "yes", "on"):
            flags.append("--no-index")
        elif key == "cert":
            variables["SSL_CERT_FILE"] = value
        elif not re.fullmatch(UNRELATED_SETTINGS, key):  # Only pip would obey it.
            return
    if sys.prefix == sys.base_prefix:
        flags += ["--prefix", site.getuserbase()]
    with tempfile.TemporaryDirectory() as folder:
        fetch = PIP + ["install", "--no-compile", "--no-deps", "--target", folder, UV]
        if subprocess.run(fetch, capture_output=True).returncode:
            return
        present = {each.metadata["Name"] for each in importlib.metadata.distributions()}
        replaced = {canonical(parsed(text).name) for text in unmet}
        with open(folder + "/kept.txt", "w") as stream:
            stream.write("\n".join(set(map(canonical, filter(None, present))) - replaced))
        command = [folder + "/bin/uv", "pip", "install", "--python", sys.executable]
        command += ["--excludes", stream.name]
        subprocess.run(command + flags + unmet, env=variables, capture_output=True)


def install(requirements):
    if all(map(is_installed, requirements)):
        return
    install_with_uv(requirements)
    importlib.invalidate_caches()
    if are_complete(requirements):
        return
    # Skip compiling, which is most of pip's time. Python compiles the few files that it imports.
    command = PIP + ["install", "--quiet", "--no-compile"]
    if sys.prefix == sys.base_prefix:
        command += ["--user", "--no-warn-script-location"]
    status = subprocess.call(command + requirements)
    if status:
        sys.exit(status)


def modules_of_job():
    """Return the optional modules that the trial's job needs, or None if it has no such job."""
    if "task" not in json.loads(os.environ.get("DET_HPARAMS", "{}")):
        return None
    command = [sys.executable, "-m", "determined_llm.preflight.needs"]
    result = subprocess.run(command, capture_output=True, text=True)
    return None if result.returncode else set(result.stdout.split())


def torchvision_for(torch):
    """Return the requirement for a torchvision that suits the image's torch, or "" for none."""
    present = version_of("torchvision")
    if present:
        return "torchvision==" + present
    # A version with a suffix, such as 2.13.0+cpu, is a special build. The usual torchvision would
    # not load beside it, and transformers would then fail to import.
    release = re.fullmatch(r"2\.(\d+)\.(\d+)", torch)
    return "torchvision==0.%d.%s" % (int(release[1]) + 15, release[2]) if release else ""


def runs_only_the_worker(config):
    entrypoint = json.loads(config or "{}").get("entrypoint") or ""
    if isinstance(entrypoint, list):
        entrypoint = " ".join(entrypoint)
    launcher = r"python\S* -m determined\.launch\.[^;&|]+ "
    return re.fullmatch("(%s)?python\\S* -m determined_llm.worker" % launcher, entrypoint.strip())


if sys.version_info < (3, 11):
    refuse("Python %d.%d" % sys.version_info[:2])

# Keep the image's torch, which matches its CUDA libraries, and the harness that the master
# installed, which matches the master.
kept = {}
torch = version_of("torch")
if torch and is_older(torch, 2, 11):
    refuse("torch " + torch)
if torch:
    kept["torch"] = "torch==" + torch
    kept["torchvision"] = torchvision_for(torch)
harness = version_of("determined")
if harness and not is_older(harness, 0, 38, 1):
    kept["determined"] = "determined==" + harness
if not harness and importlib.util.find_spec("determined"):  # A fork may have another name.
    kept["determined"] = ""

config = os.environ.get("DET_EXPERIMENT_CONFIG", "")
wanted = []
optional = []
with open("requirements.txt") as stream:
    for line in stream:
        line, _, pattern = line.partition("# if:")
        line, _, modules = line.partition("# for:")
        requirement = line.partition("#")[0].strip()
        requirement = kept.get(requirement.partition("==")[0], requirement)
        matches = re.search(pattern.strip(), config)
        if requirement and modules:
            optional.append((requirement, modules.split(), matches))
        elif requirement and matches:
            wanted.append(requirement)

# Install the common part first, since reading the job takes some of it.
install(wanted)
needed = modules_of_job()
# Go by the patterns too if a script runs, whose needs are unknown.
is_known = needed is not None and runs_only_the_worker(config)
extras = [
    requirement
    for requirement, modules, matches in optional
    if (needed and needed.intersection(modules)) or (matches and not is_known)
]
if not all(map(is_installed, extras)):
    install(wanted + extras)
PYTHON

# Lets scripts in subfolders import the uploaded package.
export PYTHONPATH="$PWD${PYTHONPATH:+:$PYTHONPATH}"
