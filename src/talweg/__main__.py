"""The `talweg` command, and `python -m talweg`."""

import sys

from talweg._extras import needs


def main() -> None:
    try:
        if sys.argv[1:2] == ["doctor"]:  # it must run without the other commands' libraries
            from talweg import doctor

            sys.exit(doctor.run(sys.argv[2:]))
        with needs("race"):
            from talweg import cli
        sys.exit(cli.run(sys.argv[1:]))
    except ImportError as error:
        sys.exit(f"talweg: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
