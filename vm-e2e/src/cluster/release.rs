//! The last release's chart and image, built from this repository's history, for a test to upgrade from.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::Result;
use holdover_tests::run;

use super::{Cluster, node};
use crate::workspace;

const COMMIT: &str = "1e44e21";
const VERSION: &str = "0.1.0";
/// The test that needs it.
pub const TEST: &str = "supervisor::an_upgrade_from_the_last_release_has_no_gap";
/// In the cluster's directory.
const DIR: &str = "release";
pub const IMAGE: &str = "release/holdover.tar";

pub fn stage(cluster: &Path) -> Result<()> {
    let (tree, dir) =
        (crate::image::cache()?.join(format!("release-{VERSION}")), cluster.join(DIR));
    let binary = tree.join("target/debug/holdover");
    if !binary.exists() {
        eprintln!("vm-e2e: building holdover {VERSION}");
        fs::create_dir_all(&tree)?;
        let unpack = format!(r#"set -o pipefail; git archive {COMMIT} | tar -xC "$0""#);
        run(Command::new("bash").args(["-c", &unpack]).arg(&tree).current_dir(workspace()));
        let mut cargo = Command::new(env!("CARGO"));
        run(cargo
            .args(["build", "--locked", "--bin=holdover", "--target-dir=target"])
            .current_dir(&tree));
    }
    fs::create_dir(&dir)?;
    fs::copy(binary, dir.join("holdover"))?;
    std::os::unix::fs::symlink(tree, dir.join("tree"))?;
    node::pack_agent(&dir, VERSION)
}

impl Cluster {
    /// Installs the last release, where nothing is installed.
    pub fn install_release(&self) {
        let tree = self.dir.join(DIR).join("tree");
        assert!(
            tree.exists(),
            "CANNOT RUN: the release is not staged; run: make cluster-test TESTS={TEST}"
        );
        self.guest("node import /share/release/holdover.tar");
        self.helm_from(&tree, &[]);
        self.await_rollout();
        self.await_gate();
    }
}
