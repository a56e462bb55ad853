//! QEMU's command line.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::Signal;

use crate::image::{Image, Member, Role};

const MACHINE: &str = "-nodefaults -display none -no-reboot -nic none \
    -machine q35,kernel-irqchip=split -device intel-iommu,intremap=on,eim=on \
    -smp 8,sockets=2,cores=2,threads=2 -m 2G \
    -object memory-backend-ram,id=m0,size=1G -numa node,memdev=m0,cpus=0-3 \
    -object memory-backend-ram,id=m1,size=1G -numa node,memdev=m1,cpus=4-7 \
    -device edu,addr=0x10 -device edu,addr=0x11";
/// An oops ends the machine as a panic does, and a panic ends QEMU.
const KERNEL_ARGS: &str =
    "console=ttyS0 loglevel=5 panic=-1 oops=panic mitigations=off tsc=reliable intel_iommu=on";
const KVM: &str = "-accel kvm -cpu host";
/// Without x2APIC, opening and closing VFIO devices soon leaves an emulated CPU with a dead timer.
const EMULATION: &str = "-accel tcg,thread=multi -cpu Nehalem,+x2apic";
/// Among a guest's kernel arguments, this makes its clock advance by 1 ns with each instruction.
pub const COUNT_INSTRUCTIONS: &str = "holdover.icount";
/// With x2APIC, QEMU ends at the first access to its timer.
const COUNTING: &str = "-accel tcg,thread=single -icount shift=0 -cpu Nehalem";

/// The machine, with `dir/share` as `/share`. It has no serial port yet.
pub(crate) fn command(image: &Image, dir: &Path, kernel_args: &str) -> Result<Command> {
    File::create(dir.join("spare.img"))?.set_len(64 << 20)?;
    let accelerator = match kernel_args.contains(COUNT_INSTRUCTIONS) {
        true => COUNTING,
        false if kvm_works(image, dir) => KVM,
        false => EMULATION,
    };
    let mut qemu = bare(image, accelerator);
    qemu.arg("-append").arg(format!("{KERNEL_ARGS} {kernel_args}"));
    qemu.arg("-initrd").arg(image.kernel.join("initrd.cpio"));
    let disk = |file: &Path, more| format!("file={},if=virtio,format=raw,{more}", quoted(file));
    qemu.args(["-drive", &disk(&image.disk, "snapshot=on")]);
    qemu.args(["-drive", &disk(&dir.join("spare.img"), "cache=unsafe")]);
    let share = |path: &Path, tag| {
        format!("local,path={},security_model=none,mount_tag={tag}", quoted(path))
    };
    qemu.args(["-virtfs", &share(&dir.join("share"), "share")]);
    qemu.args(["-virtfs", &share(&image.kernel.join("modules"), "modules,readonly=on")]);
    if let Role::Node(member) = image.role {
        qemu.args(["-netdev", &network(member), "-device", "virtio-net-pci,netdev=net,romfile="]);
    }
    Ok(qemu)
}

/// A node reaches the loopback of QEMU's network namespace, which has no way out, as 10.0.2.1. Its kubelet's
/// port is brought out on its own address. The first node's NFS port is on that loopback, for both nodes.
fn network(member: Member) -> String {
    let address = member.address();
    let nfs = if member == Member::First { ",hostfwd=tcp:127.0.0.1:2049-:2049" } else { "" };
    format!("user,id=net,host=10.0.2.1,hostfwd=tcp:{address}:10250-{address}:10250{nfs}")
}

/// A path within one of QEMU's comma-separated options.
pub(crate) fn quoted(path: &Path) -> String {
    path.to_string_lossy().replace(',', ",,")
}

/// Debian's QEMU, run where it was unpacked, with its own libraries.
fn bare(image: &Image, accelerator: &str) -> Command {
    let usr = image.base.join("qemu/usr");
    let libraries = usr.join("lib/x86_64-linux-gnu");
    let mut qemu = Command::new(libraries.join("ld-linux-x86-64.so.2"));
    qemu.arg("--library-path").arg(&libraries).arg(usr.join("bin/qemu-system-x86_64"));
    qemu.arg("-L").arg(usr.join("share/qemu")).arg("-L").arg(usr.join("share/seabios"));
    qemu.env("QEMU_MODULE_DIR", libraries.join("qemu"));
    qemu.args(accelerator.split(' ')).args(MACHINE.split_whitespace());
    qemu.arg("-kernel").arg(image.kernel.join("vmlinuz"));
    end_with_us(&mut qemu);
    qemu
}

/// Has the command's process killed when this thread ends, however that is.
pub(crate) fn end_with_us(command: &mut Command) {
    // SAFETY: `prctl` is one system call, which is safe between fork and exec.
    unsafe { command.pre_exec(|| Ok(nix::sys::prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}

/// Some virtual machines have a `/dev/kvm` on which no ordinary kernel boots, so this tries one.
fn kvm_works(image: &Image, dir: &Path) -> bool {
    static WORKS: OnceLock<bool> = OnceLock::new();
    let boots = || {
        File::options().read(true).write(true).open("/dev/kvm").ok()?;
        let console = dir.join("kvm.log");
        let mut qemu = bare(image, KVM);
        qemu.args(["-append", KERNEL_ARGS, "-serial"]).arg(format!("file:{}", console.display()));
        let mut qemu = qemu.stdin(Stdio::null()).stderr(Stdio::null()).spawn().ok()?;
        let deadline = Instant::now() + Duration::from_secs(8);
        while qemu.try_wait().ok()?.is_none() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
        let _ = (qemu.kill(), qemu.wait());
        // With no disk, that is as far as a kernel can come.
        Some(fs::read_to_string(console).ok()?.contains("Unable to mount root fs"))
    };
    *WORKS.get_or_init(|| {
        let works = boots() == Some(true);
        eprintln!("vm-e2e: using {}", if works { "KVM" } else { "emulation: no KVM that works" });
        works
    })
}
