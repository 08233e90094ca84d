"""A script for a finding between two interpreters."""

from torchparity.scripts.writer import Body, Writer, indented

_THERE = "TORCHPARITY_IN_OTHER"


class TwoInterpretersWriter(Writer):
    """The script runs the call here, and then itself in the other interpreter, which gets the expected result."""

    def _checks(self, body: Body) -> tuple[str, list[str], list[str]]:
        returned, here, there = super()._checks(body)
        has_result = any(line.startswith("expected =") for line in here)
        given = ", input=pickle.dumps(expected)" * has_result
        handover = [
            f'env = os.environ | {{"{_THERE}": "1", "PYTHONPATH": "", "PYTHONHOME": ""}}',
            f"sys.exit(subprocess.run([other, __file__], env=env{given}).returncode)",
        ]
        receipt = ["expected = pickle.load(sys.stdin.buffer)"] * has_result
        return returned, [f'if "{_THERE}" not in os.environ:', *indented(here + handover), *receipt], there
