//! A disposable machine with a real kernel: two NUMA nodes, SMT, an IOMMU, two VFIO devices, a spare
//! disk and no network.
//!
//! [`Guest::boot`] builds what is missing of it and starts it. A test then drives it with
//! [`Guest::run`], or is itself one of the [`programs`] that are copied in. [`cluster`] makes such a
//! machine a Kubernetes node, and [`batch`] a batch node with systemd, Slurm and the package.

pub mod batch;
pub mod cluster;
mod guest;
mod image;
mod machine;
pub mod programs;

use std::path::{Path, PathBuf};

pub use guest::{Guest, Output, despite_stale_breakpoints, shell};
pub use image::Kernel;
pub use machine::COUNT_INSTRUCTIONS;

fn workspace() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap_or(Path::new("."))
}

/// Where the evidence of a failed run is kept.
fn failures() -> PathBuf {
    workspace().join("target/vm-e2e")
}
