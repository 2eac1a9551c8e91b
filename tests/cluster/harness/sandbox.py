"""Runs one container's command in namespaces of its own: `python -I -S sandbox.py PLAN LABEL`.

Its root is a fresh tmpfs, which holds the system's programs and this Python environment, read-only,
and the pod's mounts. As in our images, the entry point is an init that passes SIGTERM on. A `command`
replaces it, and is then process 1, which ignores SIGTERM until it has a handler.
"""

import ctypes
import json
import os
import signal
import sys
from pathlib import Path

_NEW_NAMESPACES = 0x20000 | 0x4000000 | 0x8000000 | 0x20000000  # mount, UTS, IPC and PID
_READ_ONLY, _REMOUNT, _BIND = 1, 32, 4096
_PR_SET_PDEATHSIG = 1
_START_ERROR = 128
_SYSTEM = (
    "/usr /bin /sbin /lib /lib64 /sys /etc/ld.so.cache /etc/ssl /etc/alternatives /etc/passwd /etc/group"
)
_DEVICES = "/dev/null /dev/zero /dev/random /dev/urandom"

libc = ctypes.CDLL(None, use_errno=True)


def call(function, *arguments):
    if function(*(os.fsencode(item) if isinstance(item, str | Path) else item for item in arguments)):
        raise OSError(
            ctypes.get_errno(), f"{function.__name__}{arguments}: {os.strerror(ctypes.get_errno())}"
        )


def mount_new(kind, target, options=None):
    target.mkdir(parents=True, exist_ok=True)
    call(libc.mount, kind, target, kind, 0, options)


def bind(root, source, target, read_only):
    inside = root / target.lstrip("/")
    if not inside.exists():
        inside.parent.mkdir(parents=True, exist_ok=True)
        inside.mkdir() if Path(source).is_dir() else inside.touch()
    call(libc.mount, source, inside, None, _BIND, None)
    if read_only:
        call(libc.mount, None, inside, None, _REMOUNT | _BIND | _READ_ONLY, None)


def build_root(root, plan):
    mount_new("tmpfs", root, "mode=755")
    (root / "tmp").mkdir()
    (root / "tmp").chmod(0o1777)
    for path in _SYSTEM.split():
        if Path(path).exists():
            bind(root, path, path, True)
    for path in _DEVICES.split():
        bind(root, path, path, False)
    mount_new("proc", root / "proc")
    mount_new("tmpfs", root / "dev/shm", "size=64m")

    # A link into a shared folder, since the node replaces the file whenever endpoints change.
    hosts = Path(plan["hosts"])
    bind(root, hosts.parent, "/etc/dns", True)
    (root / "etc/hosts").symlink_to(f"dns/{hosts.name}")
    (root / "etc/host.conf").write_text("multi on\n")
    (root / "etc/nsswitch.conf").write_text("hosts: files\n")

    # Parents first, or a pod's /tmp would hide a clone that lies below it.
    mounts = plan["mounts"] + [(path, path, True) for path in plan["image"]]
    for source, target, read_only in sorted(mounts, key=lambda mount: mount[1]):
        bind(root, source, target, read_only)
    if plan["read_only_root"]:
        call(libc.mount, None, root, None, _REMOUNT | _BIND | _READ_ONLY, None)


def enter(root, plan):
    build_root(root, plan)
    call(libc.sethostname, plan["hostname"], len(plan["hostname"]))
    os.chroot(root)
    os.chdir(plan["directory"])
    os.setgroups(plan["groups"])
    os.setgid(plan["groups"][0])
    os.setuid(plan["user"])
    call(libc.prctl, _PR_SET_PDEATHSIG, signal.SIGKILL)  # last, because a change of user clears it
    if plan["init"] and (child := os.fork()):
        return supervise(child)
    return os.execvpe(plan["command"][0], plan["command"], plan["environment"])


def supervise(child):
    signal.signal(signal.SIGTERM, lambda number, _: os.kill(child, number))
    code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return code if code >= 0 else 128 - code


def main(plan_file):
    plan = json.loads(plan_file.read_text())
    os.umask(0o022)
    call(libc.unshare, _NEW_NAMESPACES)
    if (child := os.fork()) == 0:
        try:
            return enter(plan_file.with_name("root"), plan)
        except OSError as error:
            print(f"cannot start {plan['command'][0]}: {error}", file=sys.stderr)
            return _START_ERROR
    plan_file.with_name("pid").write_text(str(child))
    return supervise(child)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
