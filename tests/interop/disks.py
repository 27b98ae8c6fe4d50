"""Small disks that a test can fill. Mounting needs root."""

import contextlib
import subprocess


@contextlib.contextmanager
def mounted(folder, size):
    """Makes `folder` an empty disk, of a size such as `4m`."""
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk):
    """Writes the file `ballast` until no room is left."""
    with contextlib.suppress(OSError), (disk / "ballast").open("wb", buffering=0) as ballast:
        while True:
            ballast.write(bytes(4096))
