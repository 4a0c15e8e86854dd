"""Finds the tests and their steps by reading the sources, so that nothing has to be built first."""

from __future__ import annotations

import json
import re
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
NEEDS_ROOT = "needs root"
NEEDS_FULL = "needs --full"

# Comments and literals come first, so that what is inside them is not taken for code.
TOKEN = re.compile(
    r"""
      //[^\n]* | /\*.*?\*/
    | \b[bc]?r(?P<hashes>\#*)".*?"(?P=hashes) | "(?:\\.|[^"\\])*" | '(?:\\.|[^'\\])'
    | \#\[(?P<attribute>(?:r\#".*?"\#|"(?:\\.|[^"\\])*"|[^]"])*)]
    | \bmod\s+(?P<module>\w+)\s*(?P<module_end>[;{])
    | \bfn\s+(?P<function>\w+)
    | \b(?P<when>always|full)\s+(?P<step>\w+::\w+)
      (?:\s+after\s*\[(?P<after>[^]]*)])? (?:\s+undone_by\s+(?P<undone_by>\w+::\w+))?
    | [{};]
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass(frozen=True)
class Target:
    """What cargo builds one test program from."""

    package: str
    kind: str
    name: str
    source: Path
    # False for `test = false` in Cargo.toml.
    is_tested: bool

    @property
    def is_unit(self) -> bool:
        return self.kind != "test" or self.package != "cloudtaser-rig"


@dataclass
class Step:
    name: str
    needs_full: bool
    after: list[str]
    undone_by: str | None


@dataclass
class Test:
    target: Target
    # As libtest has it: `module::function`.
    name: str
    file: Path
    # The reason in its `#[ignore]`.
    ignored: str | None
    steps: list[Step] = field(default_factory=list)


def find_targets() -> list[Target]:
    command = ["cargo", "metadata", "--no-deps", "--offline", "--format-version=1"]
    metadata = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    targets = []
    for package in metadata["packages"]:
        for target in package["targets"]:
            kind = target["kind"][0]
            if kind in ("lib", "bin", "test"):
                targets.append(Target(package["name"], kind, target["name"], Path(target["src_path"]), target["test"]))
    return targets


def find_tests(targets: list[Target]) -> list[Test]:
    tests = []
    for target in targets:
        if target.is_tested or target.kind == "test":
            tests += read_module(target, target.source, target.source.parent, [])
    for test in tests:
        check_declarations(test)
    return tests


def read_module(target: Target, file: Path, folder: Path, path: list[str]) -> list[Test]:
    """The tests in `file` and in its submodules, whose files are in `folder`."""
    tests: list[Test] = []
    attributes: list[str] = []
    # For each open brace, the module that it opens, if any.
    braces: list[str | None] = []
    for token in TOKEN.finditer(file.read_text()):
        if token["attribute"]:
            attributes.append(token["attribute"])
            continue
        if token[0].startswith("/"):
            continue
        inline = [module for module in braces if module]
        if token["module_end"] == ";":
            child_folder = folder.joinpath(*inline, token["module"])
            child = module_file(file, child_folder, attributes)
            if child.name == "mod.rs":
                child_folder = child.parent
            tests += read_module(target, child, child_folder, [*path, *inline, token["module"]])
        elif token["module_end"] == "{" or token[0] == "{":
            braces.append(token["module"])
        elif token[0] == "}":
            braces.pop()
        elif token["function"] and any(re.match(r"(tokio::)?test\b", attribute) for attribute in attributes):
            name = "::".join([*path, *inline, token["function"]])
            tests.append(Test(target, name, file, attribute_value(attributes, "ignore")))
        elif token["step"] and tests:
            after = re.findall(r"\w+::\w+", token["after"] or "")
            tests[-1].steps.append(Step(token["step"], token["when"] == "full", after, token["undone_by"]))
        attributes = []
    return tests


def module_file(parent: Path, folder: Path, attributes: list[str]) -> Path:
    explicit = attribute_value(attributes, "path")
    if explicit:
        return parent.parent / explicit
    for file in [folder.with_suffix(".rs"), folder / "mod.rs"]:
        if file.exists():
            return file
    sys.exit(f"scripts/test: {parent} declares the module {folder.name}, which has no file")


def attribute_value(attributes: list[str], name: str) -> str | None:
    for attribute in attributes:
        key, _, value = attribute.partition("=")
        if key.strip() == name:
            return value.strip().strip('"')
    return None


def check_declarations(test: Test) -> None:
    if test.ignored not in (None, NEEDS_ROOT, NEEDS_FULL):
        sys.exit(f'scripts/test: the reason to ignore {test.name} must be "{NEEDS_ROOT}" or "{NEEDS_FULL}"')
    names = [step.name for step in test.steps]
    for place, step in enumerate(test.steps):
        for earlier in step.after:
            if earlier not in names[:place]:
                sys.exit(f"scripts/test: {step.name} comes after {earlier}, which is no earlier step")
        if step.undone_by and step.undone_by not in names[place + 1 :]:
            sys.exit(f"scripts/test: {step.name} is undone by {step.undone_by}, which is no later step")
