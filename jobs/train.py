"""`elastic train` as the entry script of a Ray job.

ray job submit --working-dir . -- python jobs/train.py CONFIG [dotted.key=value ...]
"""

import os
import sys

if __name__ == "__main__":
    # In place of this file's folder, as under `python -m elastic`: a task of your own lives there.
    sys.path[0] = os.getcwd()

    from elastic.cli.main import main

    main(["train", *sys.argv[1:]])
