//! QEMU, the guest's disk and the kernels: built from Debian's packages once, and cached.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
pub enum Kernel {
    #[value(name = "6.1")]
    V6_1,
    #[value(name = "6.12")]
    V6_12,
    /// The newest that Debian had when it was cached.
    Newest,
}

impl Kernel {
    pub const ALL: [Self; 3] = [Self::V6_1, Self::V6_12, Self::Newest];

    pub(crate) fn suite(self) -> &'static str {
        match self {
            Self::V6_1 => "bookworm",
            Self::V6_12 => "trixie",
            Self::Newest => "trixie-backports",
        }
    }
}

/// What a machine is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    BareMetal,
    /// It has systemd and Slurm.
    Batch,
    /// It has containerd too, and a network card.
    Node(Member),
}

/// Which of a cluster's nodes a machine is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Member {
    /// It is there for as long as the cluster, and serves NFS.
    First,
    /// It is there for one test.
    Second,
}

impl Member {
    pub fn name(self) -> &'static str {
        match self {
            Self::First => "node",
            Self::Second => "node2",
        }
    }

    pub fn address(self) -> &'static str {
        match self {
            Self::First => "10.0.2.15",
            Self::Second => "10.0.2.16",
        }
    }
}

pub(crate) struct Image {
    pub role: Role,
    /// Has `qemu/` and `busybox`.
    pub base: PathBuf,
    pub disk: PathBuf,
    /// Has `vmlinuz`, `initrd.cpio` and `modules/`.
    pub kernel: PathBuf,
    /// Held for as long as the machine runs: one machine, or one cluster, is all that a small host bears.
    _turn: File,
}

impl Image {
    pub fn get(kernel: Kernel, role: Role) -> Result<Self> {
        let cache = cache()?.join("vm");
        fs::create_dir_all(&cache).with_context(|| format!("creating {}", cache.display()))?;
        let turn = File::create(cache.join("lock"))?;
        if role != Role::Node(Member::Second) {
            turn.lock()?;
        }

        let mut recipe = DefaultHasher::new();
        [include_str!("../image/build.sh"), include_str!("../image/initramfs.sh")]
            .hash(&mut recipe);
        let dir = cache.join(format!("{:016x}", recipe.finish()));
        let (base, suite) = (dir.join("base"), kernel.suite());
        fs::create_dir_all(&dir)?;
        build("base", &base, &[])?;
        build("kernel", &dir.join(suite), &[base.as_ref(), suite.as_ref()])?;
        let disk = match role {
            Role::BareMetal => base.join("root.img"),
            Role::Batch | Role::Node(_) => {
                build("node", &dir.join("node"), &[])?;
                dir.join("node/root.img")
            }
        };
        Ok(Self { role, base, disk, kernel: dir.join(suite), _turn: turn })
    }

    /// A directory with the programs of Debian's containerd 2.
    pub fn containerd_2(&self) -> Result<PathBuf> {
        let dir = self.base.with_file_name("containerd");
        build("containerd", &dir, &[self.base.as_ref()]).map(|()| dir)
    }
}

pub(crate) fn cache() -> Result<PathBuf> {
    let var = |name| std::env::var_os(name).map(PathBuf::from);
    let general = || var("XDG_CACHE_HOME").or_else(|| Some(var("HOME")?.join(".cache")));
    let cache = var("HOLDOVER_CACHE").or_else(|| Some(general()?.join("holdover")));
    Ok(std::path::absolute(cache.context("set HOME or HOLDOVER_CACHE")?)?)
}

fn build(part: &str, dir: &Path, more: &[&OsStr]) -> Result<()> {
    if dir.exists() {
        return Ok(());
    }
    eprintln!("vm-e2e: building {} from Debian's packages", dir.display());
    let mut command = Command::new(if nix::unistd::geteuid().is_root() { "env" } else { "sudo" });
    if command.get_program() == "sudo" {
        command.arg("--preserve-env");
    }
    command.arg(crate::workspace().join("vm-e2e/image/build.sh")).arg(part).arg(dir).args(more);
    ensure!(command.status()?.success(), "{command:?} failed");
    Ok(())
}
