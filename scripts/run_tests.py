"""`scripts/test`: selects tests, installs and builds what they need, runs them, and lists what it skipped."""

from __future__ import annotations

import argparse
import os
import re
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import needs
import tools
from find_tests import NEEDS_FULL, NEEDS_ROOT, ROOT, Step, Target, Test, find_targets, find_tests
from idle_job import IdleJob

NEEDS_CLANG = "needs clang and libelf"
NOT_NAMED = "no named step relies on it"
NOT_REACHED = "the test failed before it"

# A plain run repeats these black-box tests on Vault.
ON_VAULT = ["store::", "grants::", "values::", "store_answers::"]
# In the name of a test of something that Vault's community edition does not have.
ONLY_ON_OPENBAO = "on_openbao"
# --full repeats these tests of the node in direct mode.
IN_DIRECT_MODE = ["workloads::", "commands::", "declared::", "rotation::", "pod_rules::", "migration::"]
IN_DIRECT_MODE += ["chart_unchanged::", "stand_ins::each_container", "stand_ins::a_change_restarts"]
IN_DIRECT_MODE += ["certificates::", "templates::"]

# What a whole run with --full consists of, in its order.
PARTS = ["lint", "unit", "agent", "black_box", "guest", "node", "trial", "seeds", "vault", "chaos", "fuzz", "soak"]
PARTS += ["arm64", "guest-bookworm", "guest-bullseye", "agent-bookworm", "node-direct", "node-oldest"]


@dataclass
class Options:
    unit: bool
    full: bool
    names: list[str]
    parts: list[str]

    def includes(self, part: str) -> bool:
        return not self.parts or part in self.parts

    @property
    def is_whole_run(self) -> bool:
        return not self.unit and not self.names


@dataclass
class Selection:
    tests: list[Test] = field(default_factory=list)
    # The reason for each, by name.
    skipped_tests: dict[str, str] = field(default_factory=dict)
    skipped_steps: dict[str, str] = field(default_factory=dict)


def main() -> None:
    options = parse_options()
    if options.full and os.geteuid() != 0:
        refuse("--full needs root, for its nodes and guests")
    if os.environ.get("CLOUDTASER_BAO"):
        os.environ["CLOUDTASER_BAO"] = str(Path(os.environ["CLOUDTASER_BAO"]).absolute())
    os.chdir(ROOT)
    # As after Ctrl-C, the linters are then stopped too.
    for ending in [signal.SIGTERM, signal.SIGHUP]:
        signal.signal(ending, signal.default_int_handler)

    targets = find_targets()
    known = find_tests(targets)
    runner = Runner(options, targets, known, select(known, options))
    try:
        if runner.selection.tests:
            runner.run()
        else:
            runner.failures.append("none of the selected tests can run here")
    except subprocess.CalledProcessError as error:
        runner.failures.append(" ".join(error.cmd))
    except KeyboardInterrupt:
        runner.failures.append("the run was interrupted")
    finally:
        if runner.lint:
            runner.lint.stop()
    runner.report()
    sys.exit(1 if runner.failures else 0)


def parse_options() -> Options:
    parser = argparse.ArgumentParser(prog="scripts/test", description="Runs the linters and the tests.")
    extent = parser.add_mutually_exclusive_group()
    extent.add_argument("--unit", action="store_true", help="only the unit tests, which need no root and no tools")
    extent.add_argument("--full", action="store_true", help="also the slow tests, and other stores and systems")
    parser.add_argument("names", nargs="*", metavar="NAME", help="only the tests and steps whose names contain this")
    parser.add_argument("--part", action="append", default=[], choices=PARTS, help="with --full: only this part")
    arguments = parser.parse_intermixed_args()
    if arguments.part and (arguments.names or not arguments.full):
        parser.error("--part needs --full, and no NAME")
    return Options(arguments.unit, arguments.full, arguments.names, arguments.part)


def refuse(why: str) -> None:
    print(f"scripts/test: {why}", file=sys.stderr)
    sys.exit(2)


def matches(name: str, parts: list[str]) -> bool:
    return any(part in name for part in parts)


def select(known: list[Test], options: Options) -> Selection:
    candidates = [test for test in known if test.target.is_unit or not options.unit]
    all_names = [test.name for test in candidates] + [step.name for test in candidates for step in test.steps]
    for part in options.names:
        if not any(part in name for name in all_names):
            refuse(f"no {'unit test' if options.unit else 'test or step'} has {part!r} in its name")

    selection = Selection()
    for test in candidates:
        is_wanted_whole = not options.names or matches(test.name, options.names)
        steps = {step.name for step in test.steps if matches(step.name, options.names)}
        if not is_wanted_whole and not steps:
            continue
        reason = reason_to_skip(test, options)
        if reason:
            selection.skipped_tests[f"{test.target.name}: {test.name}"] = reason
            continue
        selection.tests.append(test)
        if is_wanted_whole:
            steps |= {step.name for step in test.steps if options.full or not step.needs_full}
        steps = with_required_steps(steps, test.steps)
        for step in test.steps:
            if step.name not in steps:
                selection.skipped_steps[step.name] = NEEDS_FULL if is_wanted_whole else NOT_NAMED
    return selection


def reason_to_skip(test: Test, options: Options) -> str | None:
    if needs.needs_full(test) and not options.full and not options.names:
        return NEEDS_FULL
    if needs.needs_root(test) and os.geteuid() != 0:
        return NEEDS_ROOT
    if options.unit and test.target.package == needs.NODE_AGENT and tools.missing_packages("bpf"):
        return NEEDS_CLANG
    return None


def with_required_steps(names: set[str], steps: list[Step]) -> set[str]:
    order = [step.name for step in steps]
    while True:
        required = set(names)
        for step in steps:
            if step.name not in names:
                continue
            required.update(step.after)
            if step.undone_by and names.intersection(order[order.index(step.undone_by) :]):
                required.add(step.undone_by)
        if required == names:
            return names
        names = required


@dataclass
class Runner:
    options: Options
    targets: list[Target]
    known: list[Test]
    selection: Selection
    needed: set[str] = field(default_factory=set)
    # For the tests, and not for the builds.
    environment: dict[str, str] = field(default_factory=dict)
    lint: IdleJob | None = None
    passed: int = 0
    failures: list[str] = field(default_factory=list)

    def run(self) -> None:
        self.install_and_build()
        # Most of a black-box test is waiting for a real part.
        self.environment["RUST_TEST_THREADS"] = os.environ.get("RUST_TEST_THREADS") or "4"
        self.environment["CLOUDTASER_TEST_SKIPPED_STEPS"] = ",".join(self.selection.skipped_steps)
        if self.options.full:
            self.environment["CLOUDTASER_TEST_FULL"] = "1"
        # Rigs that tests share are never dropped, so their files go here.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            self.environment["TMPDIR"] = folder
            if self.options.includes("unit"):
                self.run_unit_tests()
            for target in self.targets:
                if target.kind == "test" and target.name not in PARTS:
                    self.failures.append(f"the test program {target.name} is missing from PARTS in run_tests.py")
                if target.kind == "test" and self.options.includes(target.name):
                    self.run_program(target.name)
            if self.options.full:
                self.run_full_additions()
            elif self.options.is_whole_run:
                self.run_program("black_box", ON_VAULT, CLOUDTASER_TEST_STORE="vault")
        if self.lint and not self.lint.finish():
            self.failures.append("scripts/lint")

    def install_and_build(self) -> None:
        for test in self.selection.tests:
            self.needed |= needs.needs_of(test)
        repeats_on_vault = self.options.full or self.options.is_whole_run
        if self.selected("black_box") and repeats_on_vault:
            self.needed.add("vault")
        if "openbao" in self.needed and os.environ.get("CLOUDTASER_TEST_STORE") == "vault":
            self.needed.add("vault")

        packages = {test.target.package for test in self.selection.tests}
        if not self.options.unit and needs.NODE_AGENT in self.needed | packages:
            subprocess.run([sys.executable, "scripts/tools.py", "bpf"], stdout=subprocess.DEVNULL, check=True)
        if not self.needed:
            return
        if os.environ.get("CLOUDTASER_BAO"):
            # A wrong value stops the run before the build, not after it.
            subprocess.run([sys.executable, "scripts/tools.py", "openbao"], stdout=subprocess.DEVNULL, check=True)
        # Before the downloads below, which hold the cache's lock.
        linters = ""
        if self.options.is_whole_run:
            linters = output_of([sys.executable, "scripts/tools.py", "linters", "python-linters"], {})
        # The tools download while the code compiles. install_tools waits for that, and fails where it did.
        subprocess.Popen(tools_command(self.needed), stdout=subprocess.DEVNULL)
        if self.options.is_whole_run and self.options.includes("lint"):
            # Clippy takes minutes, and the tests spend much of their time waiting.
            self.lint = IdleJob(["scripts/lint"], {"CLOUDTASER_LINTERS": linters})
        self.build()
        self.environment["CLOUDTASER_TOOLS"] = install_tools(self.needed)

    def build(self) -> None:
        if self.options.is_whole_run:
            # The last step of each wrapper uses one core, so those are built beside the rest.
            command = ["sh", "-c", "scripts/build-wrapper && scripts/build-direct"]
            with subprocess.Popen(command) as wrappers:
                subprocess.run(["scripts/build"], check=True)
            if wrappers.returncode != 0:
                raise subprocess.CalledProcessError(wrappers.returncode, command)
            return
        programs = [target for target in self.targets if target.kind == "bin" and target.name in self.needed]
        # With --workspace, dependencies keep the features of a whole build, and are not compiled again.
        subprocess.run(["cargo", "build", "--locked", "--workspace", *cargo_flags(programs)], check=True)
        if needs.STATIC_WRAPPER in self.needed:
            subprocess.run(["scripts/build-wrapper"], check=True)
        if needs.DIRECT_WRAPPER in self.needed:
            subprocess.run(["scripts/build-direct"], check=True)

    def run_unit_tests(self) -> None:
        tests = [test for test in self.selection.tests if test.target.kind != "test"]
        if not tests:
            return
        with_tests = {test.target for test in tests}
        targets = [target for target in self.targets if target.kind == "bin" and target in with_tests]
        flags = cargo_flags(targets)
        if any(target.kind == "lib" for target in with_tests):
            # Cargo selects a workspace's libraries only all together, and then even those with `test = false`.
            libraries = [target for target in self.targets if target.kind == "lib"]
            targets += libraries
            flags += ["--lib", *(f"--exclude={library.package}" for library in libraries if not library.is_tested)]
        self.cargo_test("the unit tests", flags, targets, tests, {})

    def run_full_additions(self) -> None:
        includes = self.options.includes
        if includes("vault"):
            self.run_program("black_box", CLOUDTASER_TEST_STORE="vault")
        for script in ["chaos", "fuzz"]:
            if self.options.is_whole_run and includes(script):
                # After a breach, chaos names the folder with its logs, so that folder must outlast this run's own.
                environment = os.environ | self.environment | {"TMPDIR": tempfile.gettempdir()}
                ran = subprocess.run([f"scripts/{script}"], env=environment, check=False)
                if ran.returncode != 0:
                    self.failures.append(f"scripts/{script}")
        if includes("soak") and self.selected("black_box", ["soak::"]):
            release = output_of(["scripts/build-release"], {})
            self.run_program("black_box", ["soak::"], CLOUDTASER_RELEASE_PROGRAMS=release)
        # The release on the systemd of RHEL 9, and on one too old to encrypt a credential.
        for debian in ["bookworm", "bullseye"]:
            if includes(f"guest-{debian}") and self.selected("guest"):
                release = output_of(["scripts/build-release"], {})
                path = install_tools(self.needed | {"openssl"}, CLOUDTASER_GUEST=debian)
                self.run_program(
                    "guest", CLOUDTASER_GUEST=debian, CLOUDTASER_TOOLS=path, CLOUDTASER_RELEASE_PROGRAMS=release
                )
        if includes("agent-bookworm") and self.selected("agent"):
            # Linux 6.1.
            path = install_tools(self.needed, CLOUDTASER_GUEST="bookworm")
            self.run_program("agent", CLOUDTASER_GUEST="bookworm", CLOUDTASER_TOOLS=path)
        if includes("node-direct"):
            self.run_program("node", IN_DIRECT_MODE, CLOUDTASER_TEST_DIRECT="1")
        if includes("node-oldest") and self.selected("node"):
            # The oldest that the chart allows. The default is the newest.
            path = install_tools(self.needed, CLOUDTASER_KUBERNETES="1.30.3")
            self.run_program("node", CLOUDTASER_KUBERNETES="1.30.3", CLOUDTASER_TOOLS=path)

    def selected(self, program: str, parts: list[str] | None = None) -> list[Test]:
        tests = [test for test in self.selection.tests if (test.target.kind, test.target.name) == ("test", program)]
        return [test for test in tests if parts is None or matches(test.name, parts)]

    def run_program(self, program: str, parts: list[str] | None = None, /, **variables: str) -> None:
        tests = self.selected(program, parts)
        if variables.get("CLOUDTASER_TEST_STORE") == "vault":
            tests = [test for test in tests if ONLY_ON_OPENBAO not in test.name]
        if not tests:
            return
        settings = [f"{name}={value}" for name, value in variables.items() if name != "CLOUDTASER_TOOLS"]
        targets = [tests[0].target]
        if program == "node":
            # They take turns by themselves, in tests/tests/node/turns.rs.
            variables["RUST_TEST_THREADS"] = str(len(tests))
        self.cargo_test(" ".join([program, *settings]), cargo_flags(targets), targets, tests, variables)

    def cargo_test(
        self, title: str, flags: list[str], targets: list[Target], tests: list[Test], variables: dict[str, str]
    ) -> None:
        command = ["cargo", "test", "--locked", "--workspace", "--no-fail-fast", *flags]
        command += ["--", "--include-ignored", "--exact", *(test.name for test in tests)]
        status, output = show_and_capture(command, os.environ | self.environment | variables)

        results = re.findall(r"^test result: \w+\. (\d+) passed;.* (\d+) filtered out", output, re.MULTILINE)
        passed = sum(int(count) for count, _ in results)
        filtered_out = sum(int(count) for _, count in results)
        found = sum(test.target in targets for test in self.known)
        self.passed += passed
        due_steps = [step for test in tests for step in test.steps if step.name not in self.selection.skipped_steps]
        passed_steps = re.findall(r"\d+ s  (\w+::\w+)$", output, re.MULTILINE)
        unfinished = [step.name for step in due_steps if step.name not in passed_steps]

        if status != 0:
            self.failures.append(f"{title}, in or before {unfinished[0]}" if unfinished else title)
            self.selection.skipped_tests.update({f"{title}: {name}": NOT_REACHED for name in unfinished[1:]})
        elif passed < len(tests):
            self.failures.append(f"{title}: {len(tests)} tests were selected, and cargo ran {passed}")
        elif passed + filtered_out > found:
            self.failures.append(f"{title}: cargo has tests that scripts/find_tests.py did not find")
        elif unfinished:
            self.failures.append(f"{title}: the step {unfinished[0]} was selected, and did not run")

    def report(self) -> None:
        skipped = self.selection.skipped_tests | self.selection.skipped_steps
        if os.environ.get("CI") is not None and {NEEDS_ROOT, NEEDS_CLANG}.intersection(skipped.values()):
            self.failures.append("CI is set, so no test may be skipped for want of root or a tool")
        print()
        for name, reason in skipped.items():
            print(f"skipped ({reason}): {name}")
        for failure in self.failures:
            print(f"FAILED: {failure}")
        print(f"scripts/test: {'FAILED' if self.failures else 'ok'}. {self.passed} passed, {len(skipped)} skipped")


def cargo_flags(targets: list[Target]) -> list[str]:
    return [f"--{target.kind}={target.name}" for target in targets]


def tools_command(needed: set[str]) -> list[str]:
    return [sys.executable, "scripts/tools.py", *(tool for tool in needs.TOOLS if tool in needed)]


def install_tools(needed: set[str], **variables: str) -> str:
    """Returns a PATH that holds the tools among `needed`."""
    return output_of(tools_command(needed), variables)


def output_of(command: list[str], variables: dict[str, str]) -> str:
    ran = subprocess.run(command, env=os.environ | variables, stdout=subprocess.PIPE, text=True, check=True)
    return ran.stdout.strip()


def show_and_capture(command: list[str], environment: dict[str, str]) -> tuple[int, str]:
    output = bytearray()
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        assert process.stdout
        while chunk := os.read(process.stdout.fileno(), 65536):
            sys.stdout.buffer.write(chunk)
            sys.stdout.buffer.flush()
            output += chunk
    return process.returncode, output.decode(errors="replace")


if __name__ == "__main__":
    main()
