"""Runs as a small helper process, and deletes the temporary folders of a killed process.

Each line of its input is a JSON pair: a folder, and whether that folder is in use. The input ends
when the process that writes it does, however that ends.
"""

import json
import shutil
import sys

if __name__ == "__main__":
    in_use: set[str] = set()
    for line in sys.stdin:
        folder, is_used = json.loads(line)
        (in_use.add if is_used else in_use.discard)(folder)
    for folder in in_use:
        shutil.rmtree(folder, ignore_errors=True)
