"""Entry point for `python -m hsrblocks`."""

from hsrblocks.cli import main

if __name__ == "__main__":
    main()
