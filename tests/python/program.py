"""Running the writehead program."""

import json
import subprocess
import sys

import pytest


class Program:
    def __init__(self, path):
        self.path = path

    def run(self, *arguments, stdin=b"", code=0, **options):
        """Checks the exit code. stdout and stderr stay bytes."""
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
        result = subprocess.run([self.path, *arguments], input=stdin, timeout=120, **options)
        assert result.returncode == code, result.stderr
        return result

    def json(self, *arguments, **options):
        return json.loads(self.run(*arguments, "--json", **options).stdout.decode())

    def failure(self, *arguments, code=1, **options):
        """The message of a run that must fail and print no result."""
        result = self.run(*arguments, code=code, **options)
        assert not result.stdout
        return result.stderr.decode()

    def peak_bytes(self, *arguments):
        if b"__asan_init" in self.path.read_bytes():
            pytest.skip("AddressSanitizer's own memory hides the program's")
        # A child's peak starts from its parent's, so a small parent goes in between.
        measure = (
            "import resource, subprocess, sys;"
            "subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
            "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
        )
        command = [sys.executable, "-c", measure, self.path, *arguments]
        return 1024 * int(subprocess.run(command, check=True, capture_output=True).stdout)
