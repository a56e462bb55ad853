//! The file that keeps CPUs and devices out of service across reboots. Every function can block.

use std::io::{self, ErrorKind};
use std::path::Path;

use resource_manager::Cordons;

use super::files;
use crate::linux::{During, Result};

/// The format is in the name, so that a release with another leaves it alone.
const FILE: &str = "cordons-v1.json";

pub fn load(dir: &Path) -> Result<Cordons> {
    let path = dir.join(FILE);
    match files::read_own(&path) {
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            Ok(Cordons::default())
        }
        read => read
            .and_then(|bytes| serde_json::from_slice(&bytes).map_err(io::Error::from))
            .during("read", path),
    }
}

pub fn save(dir: &Path, cordons: &Cordons) -> Result<()> {
    let path = dir.join(FILE);
    files::replace(&path, &files::line(cordons)).during("write", path)
}

pub fn destroy(dir: &Path) {
    files::remove(&dir.join(FILE));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cordons_of_format_1_open_whole() {
        let stored = "{\"cpus\":{\"3\":\"MCE\"},\"devices\":{\"GPU-aa\":\"ECC errors\"}}\n";
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join(FILE), stored).unwrap();
        save(dir.path(), &load(dir.path()).unwrap()).unwrap();
        assert_eq!(std::fs::read_to_string(dir.path().join(FILE)).unwrap(), stored);
    }
}
