//! A running machine, and the serial channel on which it takes scripts.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, ensure};
use tempfile::TempDir;

use crate::image::{Image, Kernel, Role};
use crate::machine::{self, quoted};

/// A guest that prints nothing for this long has hung.
const SILENCE: Duration = Duration::from_secs(600);

#[derive(Debug)]
pub struct Output {
    pub status: u8,
    /// Its stdout and stderr.
    pub text: String,
}

/// QEMU's fault. A kernel patches its code through a breakpoint, and another CPU's thread can still run that afterwards.
#[derive(Debug)]
struct StaleBreakpoint;

impl std::fmt::Display for StaleBreakpoint {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the emulator ran a breakpoint that the kernel had removed")
    }
}

/// Repeats `run`, twice at most, if the emulator's own fault has ended its guest.
pub fn despite_stale_breakpoints<T>(mut run: impl FnMut() -> Result<T>) -> Result<T> {
    for _ in 0..2 {
        match run() {
            Err(error) if error.is::<StaleBreakpoint>() => {
                eprintln!("vm-e2e: booting again: {error:#}");
            }
            result => return result,
        }
    }
    run()
}

/// It is powered off when dropped. After a failure, its console and the agents' logs are kept.
pub struct Guest {
    qemu: Child,
    channel: UnixStream,
    dir: TempDir,
    kernel: Kernel,
    kept: Option<PathBuf>,
    _image: Image,
}

impl Guest {
    /// Boots a machine with `programs`, each a name and a file, on its PATH.
    pub fn boot(kernel: Kernel, programs: &[(&str, PathBuf)], kernel_args: &str) -> Result<Self> {
        Self::boot_from(Image::get(kernel, Role::BareMetal)?, kernel, programs, kernel_args)
    }

    pub(crate) fn boot_from(
        image: Image,
        kernel: Kernel,
        programs: &[(&str, PathBuf)],
        kernel_args: &str,
    ) -> Result<Self> {
        let dir = stage(programs)?;
        let socket = dir.path().join("channel");
        let listener = UnixListener::bind(&socket)?;
        let mut qemu = machine::command(&image, dir.path(), kernel_args)?;
        qemu.arg("-serial")
            .arg(format!("file:{}", dir.path().join("share/logs/console").display()));
        qemu.args(["-chardev", &format!("socket,id=channel,path={}", quoted(&socket))]);
        qemu.args(["-device", "virtio-serial", "-device", "virtserialport,chardev=channel,nr=1"]);
        let errors = dir.path().join("share/logs/qemu");
        let mut qemu = qemu.stdin(Stdio::null()).stderr(File::create(&errors)?).spawn()?;

        listener.set_nonblocking(true)?;
        let channel = loop {
            match listener.accept() {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    ensure!(
                        qemu.try_wait()?.is_none(),
                        "QEMU did not start: {}",
                        fs::read_to_string(errors)?
                    );
                    std::thread::sleep(Duration::from_millis(10));
                }
                accepted => break accepted?.0,
            }
        };
        channel.set_read_timeout(Some(SILENCE))?;
        let mut guest = Self { qemu, channel, dir, kernel, kept: None, _image: image };
        // What is sent before the guest opens the port would be lost, so it speaks first.
        guest.receive(&mut std::io::sink()).context("booting")?;
        Ok(guest)
    }

    /// The directory that is `/share` in the guest. What is in its `logs` is kept after a failure.
    pub(crate) fn share(&self) -> PathBuf {
        self.dir.path().join("share")
    }

    /// Runs a bash script as root. An error means that the machine died or hung.
    pub fn run(&mut self, script: &str) -> Result<Output> {
        let mut text = Vec::new();
        let status = self.stream(script, &mut text)?;
        Ok(Output { status, text: String::from_utf8_lossy(&text).into_owned() })
    }

    /// [`Self::run`], with the output passed on as it comes. The script must print no NUL.
    pub fn stream(&mut self, script: &str, output: &mut impl Write) -> Result<u8> {
        // If this fails the machine is gone, and `receive` says why.
        let _ = self.channel.write_all(format!("{script}\0").as_bytes());
        self.receive(output)
    }

    fn receive(&mut self, output: &mut impl Write) -> Result<u8> {
        let (mut bytes, mut status) = ([0; 4096], Vec::new());
        while status.last() != Some(&b'\n') {
            let len = match self.channel.read(&mut bytes) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    return Err(self.fail("the guest hangs"));
                }
                Ok(0) | Err(_) => return Err(self.fail("the guest stopped")),
                Ok(len) => len,
            };
            let nul = bytes[..len].iter().position(|byte| *byte == 0);
            let (text, rest) =
                bytes[..len].split_at(if status.is_empty() { nul.unwrap_or(len) } else { 0 });
            output.write_all(text).and_then(|()| output.flush())?;
            status.extend(rest);
        }
        Ok(String::from_utf8_lossy(&status[1..]).trim().parse()?)
    }

    /// Keeps the evidence, and gives an error that says where it is.
    pub fn fail(&mut self, what: &str) -> anyhow::Error {
        let logs = self.dir.path().join("share/logs");
        let console = String::from_utf8_lossy(&fs::read(logs.join("console")).unwrap_or_default())
            .into_owned();
        let panic = console.lines().find(|line| line.contains("Kernel panic"));
        let seconds = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let kept =
            self.kept.insert(crate::failures().join(format!("{}-{seconds}", self.kernel.suite())));
        let _ = fs::create_dir_all(&kept);
        let _ = Command::new("cp").arg("-rT").arg(logs).arg(&kept).status();
        let panic = panic.map(|line| format!(": {}", line.trim())).unwrap_or_default();
        let error = anyhow!("{what}{panic}; the console and the logs are in {}", kept.display());
        if console.contains("Oops: int3") { error.context(StaleBreakpoint) } else { error }
    }

    /// Where the evidence of a failure went.
    pub fn kept(&self) -> Option<&Path> {
        self.kept.as_deref()
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        if std::thread::panicking() && self.kept.is_none() {
            eprintln!("{}", self.fail("a test failed"));
        }
        let _ = (self.qemu.kill(), self.qemu.wait());
    }
}

/// Boots a machine whose console is a shell on this terminal.
pub fn shell(kernel: Kernel, programs: &[(&str, PathBuf)]) -> Result<()> {
    let (image, dir) = (Image::get(kernel, Role::BareMetal)?, stage(programs)?);
    let mut qemu = machine::command(&image, dir.path(), "holdover.shell")?;
    // With the monitor behind it, Ctrl-C goes to the guest, and Ctrl-A x ends QEMU.
    ensure!(qemu.args(["-serial", "mon:stdio"]).status()?.success(), "QEMU failed");
    Ok(())
}

fn stage(programs: &[(&str, PathBuf)]) -> Result<TempDir> {
    let dir = TempDir::with_prefix("holdover-vm-")?;
    let share = dir.path().join("share");
    ["bin", "logs"].iter().try_for_each(|name| fs::create_dir_all(share.join(name)))?;
    fs::write(share.join("init.sh"), include_str!("../image/init.sh"))?;
    fs::write(share.join("prepare.sh"), include_str!("../image/prepare.sh"))?;
    for (name, file) in programs {
        fs::copy(file, share.join("bin").join(name))
            .with_context(|| format!("copying {}", file.display()))?;
    }
    Ok(dir)
}
