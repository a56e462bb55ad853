//! The guest as a batch node: systemd is its first process, and it has Slurm and two releases of the package.

use std::process::Command;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::image::{Image, Role};
use crate::{Guest, Kernel, programs, workspace};

/// The packages are `/opt/holdover/first.deb` and `second.deb`. Neither is installed.
pub fn boot(kernel: Kernel) -> Result<Guest> {
    let mut programs = programs::build(&["holdover", "workload", "batch"])?;
    let ((_, holdover), dir) = (programs.remove(0), TempDir::with_prefix("holdover-dist-")?);
    for (name, revision) in [("first.deb", "1"), ("second.deb", "2")] {
        let mut dist = Command::new(workspace().join("deploy/dist.sh"));
        dist.arg(dir.path().join(revision)).arg(revision).stderr(std::process::Stdio::inherit());
        dist.env("HOLDOVER_STATIC_BIN", &holdover);
        let built = dist.output()?;
        ensure!(built.status.success(), "dist.sh failed");
        let package = String::from_utf8(built.stdout)?.lines().last().unwrap_or_default().into();
        programs.push((name, package));
    }
    programs.push(("batch-node", workspace().join("vm-e2e/image/batch.sh")));
    let args = "holdover.systemd";
    let mut guest = Guest::boot_from(Image::get(kernel, Role::Batch)?, kernel, &programs, args)?;
    let output = guest.run("batch-node up")?;
    if output.status != 0 {
        return Err(guest.fail(&format!("the node did not come up: {}", output.text)));
    }
    Ok(guest)
}
