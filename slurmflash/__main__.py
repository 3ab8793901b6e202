import sys

from slurmflash.cli.main import main

sys.exit(main())
