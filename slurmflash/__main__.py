import os
import sys

# `python -m` puts the working folder first, where a user's yaml.py would shadow the library.
if sys.path[0] == os.getcwd():
    sys.path.append(sys.path.pop(0))

from slurmflash.cli.main import main

sys.exit(main())
