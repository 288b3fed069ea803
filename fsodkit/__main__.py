"""`python -m fsodkit`."""

from fsodkit.cli.app import run_program

if __name__ == "__main__":
    run_program()
