//! A guest as a Kubernetes node: its images, its start, and the socket on which it takes scripts.

use std::fs;
use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, anyhow};
use holdover_tests::run;

use super::{Driver, Options, release};
use crate::guest::despite_stale_breakpoints;
use crate::image::{Image, Member, Role};
use crate::{Guest, workspace};

/// The host, as the guest reaches it.
pub const GATEWAY: &str = "10.0.2.1";
/// In the cluster's directory: what a kubelet reaches the API server with, and the cluster's [`Options`].
pub const KUBECONFIG: &str = "node-kubeconfig";
pub const OPTIONS: &str = "options.json";
/// A directory there, with those of these programs that are to replace the disk's runtime.
pub const RUNTIME: &str = "runtime";
const RUNTIME_PROGRAMS: [&str; 5] =
    ["containerd", "containerd-shim-runc-v2", "ctr", "crio", "pinns"];
const IMAGES: [&str; 2] = ["holdover.tar", "workload.tar"];
const SAVE_LOGS: &str = "cp -rL /var/log/*.log /var/log/pods /share/logs/; ps axwo pid,stat,wchan:20,args >/share/logs/ps";

/// The agent's image, and one with `workload` and a shell, which serves as the pause image too.
pub fn pack_images(dir: &Path, busybox: &Path) -> Result<()> {
    if std::env::var_os("HOLDOVER_STATIC_BIN").is_some() {
        run(Command::new(workspace().join("deploy/image.sh")).arg(dir.join(IMAGES[0])));
    } else {
        pack_agent(dir, env!("CARGO_PKG_VERSION"))?;
    }

    let root = root_with(dir, "workload", "bin")?;
    fs::copy(busybox, root.join("bin/busybox"))?;
    for applet in ["sh", "sleep", "true"] {
        std::os::unix::fs::symlink("busybox", root.join("bin").join(applet))?;
    }
    let config = r#"{"Env":["PATH=/bin"],"Cmd":["sleep","99999999"]}"#;
    pack(&root, "localhost/workload:1", config, &dir.join(IMAGES[1]));
    Ok(())
}

/// Packs the `holdover` in `dir`, which need not be static, as an image there.
pub fn pack_agent(dir: &Path, version: &str) -> Result<()> {
    let (root, config) =
        (root_with(dir, "holdover", "")?, r#"{"Env":["PATH=/"],"Entrypoint":["/holdover"]}"#);
    pack(&root, &format!("localhost/holdover:{version}"), config, &dir.join(IMAGES[0]));
    Ok(())
}

/// Makes a root filesystem with one of `dir`'s programs in its directory `bin`, and that program's libraries.
fn root_with(dir: &Path, program: &str, bin: &str) -> Result<PathBuf> {
    let root = dir.join(program).with_extension("root");
    fs::create_dir_all(root.join(bin))?;
    run(Command::new("strip").arg(dir.join(program)).arg("-o").arg(root.join(bin).join(program)));
    let libraries = run(Command::new("ldd").arg(dir.join(program)));
    for library in libraries.split_whitespace().filter(|word| word.starts_with('/')) {
        run(Command::new("cp").args(["--parents", "--dereference", library]).arg(&root));
    }
    Ok(root)
}

fn pack(root: &Path, name: &str, config: &str, archive: &Path) {
    run(Command::new(workspace().join("deploy/pack.sh"))
        .arg(root)
        .args([name, config])
        .arg(archive));
}

/// Where a node takes scripts.
pub(crate) fn socket(dir: &Path, member: Member) -> PathBuf {
    dir.join(member.name()).with_extension("sock")
}

pub struct Node {
    guest: Guest,
    member: Member,
}

impl Node {
    pub fn boot(dir: &Path, member: Member) -> Result<Self> {
        despite_stale_breakpoints(|| Self::boot_once(dir, member))
    }

    fn boot_once(dir: &Path, member: Member) -> Result<Self> {
        let options: Options = serde_json::from_slice(&fs::read(dir.join(OPTIONS))?)?;
        let mut programs = vec![
            ("node", workspace().join("vm-e2e/image/node.sh")),
            ("kubelet", dir.join("bin/kubelet")),
            ("device-plugin", dir.join("device-plugin")),
            ("dra-driver", dir.join("dra-driver")),
            ("cri", dir.join("cri")),
            ("seal", dir.join("seal")),
            ("pest", dir.join("pest")),
            ("workload", dir.join("workload")),
        ];
        let of_runtime = RUNTIME_PROGRAMS.map(|name| (name, dir.join(RUNTIME).join(name)));
        programs.extend(of_runtime.into_iter().filter(|(_, file)| file.exists()));
        let (driver, args) = match options.driver {
            Driver::Cgroupfs => ("cgroupfs", ""),
            Driver::Systemd => ("systemd", "holdover.systemd systemd.mask=systemd-logind.service"),
        };
        let image = Image::get(options.kernel, Role::Node(member))?;
        let mut guest = Guest::boot_from(image, options.kernel, &programs, args)?;
        fs::copy(dir.join(KUBECONFIG), guest.share().join("kubeconfig"))?;
        for image in IMAGES {
            fs::copy(dir.join(image), guest.share().join(image))?;
        }
        if dir.join(release::IMAGE).exists() {
            fs::create_dir(guest.share().join("release"))?;
            fs::copy(dir.join(release::IMAGE), guest.share().join(release::IMAGE))?;
        }
        // Tests freeze filesystems under running pods, for longer than the kernel would think wise.
        let (name, address) = (member.name(), member.address());
        let script = format!(
            "set -e; sysctl -q kernel.hung_task_panic=0 kernel.hung_task_timeout_secs=0
            tar -xOf /share/holdover.tar $(tar -xOf /share/holdover.tar manifest.json | cut -d'\"' -f12) | tar -xC /opt/holdover ./holdover
            node up {driver} {name} {address}"
        );
        let output = guest.run(&script)?;
        if output.status != 0 {
            return Err(guest.fail(&format!("the node did not come up: {}", output.text)));
        }
        Ok(Self { guest, member })
    }

    /// Takes scripts on a socket in `dir` for as long as `work` runs. If that fails, the logs are kept.
    pub fn serve(mut self, dir: &Path, work: impl FnOnce() -> Result<()> + Send) -> Result<()> {
        let socket = socket(dir, self.member);
        let listener = UnixListener::bind(&socket)?;
        let outcome = std::thread::scope(|scope| {
            let work = scope.spawn(|| {
                let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
                // An empty script ends the loop.
                let _ = UnixStream::connect(&socket);
                outcome.unwrap_or_else(|_| Err(anyhow!("it panicked")))
            });
            let served = listener
                .incoming()
                .map(|client| self.answer(client?))
                .find(|answered| !matches!(answered, Ok(true)));
            drop(listener);
            served.transpose().and(work.join().unwrap())
        });
        fs::remove_file(socket)?;
        outcome.map_err(|error| {
            let _ = self.guest.run(SAVE_LOGS);
            let _ = Command::new("cp")
                .arg("-rT")
                .arg(dir.join("logs"))
                .arg(self.guest.share().join("logs"))
                .status();
            self.guest.fail(&format!("{error:#}"))
        })
    }

    /// The reply is the script's status, as one byte, and its output.
    fn answer(&mut self, mut client: UnixStream) -> Result<bool> {
        let mut script = String::new();
        client.read_to_string(&mut script)?;
        if !script.is_empty() {
            let output = self.guest.run(&script)?;
            let _ = client.write_all(&[&[output.status], output.text.as_bytes()].concat());
        }
        Ok(!script.is_empty())
    }
}
