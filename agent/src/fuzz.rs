//! What the fuzzers in `fuzz/` run. Each takes any bytes, and panics only on a fault of the agent's.

#![allow(clippy::unwrap_used, reason = "a fuzz target reports by panicking")]

use std::path::{Component, Path};
use std::time::Duration;

use resource_manager::{Cause, CpuInfo, CpuSet, Input, Ledger, Memory, Moment, Node, Policy};

use crate::config::Config;
use crate::explain;
use crate::explain::Viewer;
use crate::linux::cgroups::{Cgroup, RootName};
use crate::linux::mounts;
use crate::linux::process::Membership;
use crate::state::{Record, journal};
use crate::util::text::{printable, printable_json};
use crate::util::units::{brief, millis, parse_duration};

/// NRI's two layers of framing, and all that is read from the calls within.
pub fn nri(bytes: &[u8]) {
    crate::kubernetes::nri::fuzz::read(bytes);
}

/// A list prints as one that reads the same, and so does a policy.
pub fn cpu_list(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    if let Ok(cpus) = text.parse::<CpuSet>() {
        assert_eq!(cpus.to_string().parse().as_ref(), Ok(&cpus));
        assert_eq!(format!(" {} \r\n", text.replace(',', " , ")).parse(), Ok(cpus));
    }
    if let Ok(policy) = text.parse::<Policy>() {
        assert_eq!(policy.to_string().parse().ok(), Some(policy));
    }
}

/// Letter case and spaces around it change nothing, and any duration can be used.
pub fn duration(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let span = parse_duration(&text).ok();
    assert_eq!(parse_duration(&format!(" {}\r\n", text.to_ascii_uppercase())).ok(), span);
    if let Some(span) = span {
        assert!(!brief(span).is_empty() && (millis(span) == 0) == span.is_zero());
        assert!(Moment(1) + span >= Moment(1));
    }
}

/// A BOM and CRLF change nothing, and an error has a line that is there.
pub fn config(bytes: &[u8]) {
    let lines: Vec<_> = bytes.split(|byte| *byte == b'\n').collect();
    let plain = Config::parse(bytes);
    assert!(plain.as_ref().err().is_none_or(|error| (1..=lines.len()).contains(&error.0)));
    // A string of several lines keeps its line ends.
    let has = |text: &[u8]| bytes.windows(text.len()).any(|window| window == text);
    if ![&b"\r"[..], "\u{feff}".as_bytes(), b"'''", b"\"\"\""].into_iter().any(has) {
        let saved = ["\u{feff}".as_bytes(), &lines.join(&b"\r\n"[..])].concat();
        assert_eq!(Config::parse(&saved).ok(), plain.ok());
    }
}

/// Whatever can be read of a journal is stored as it was read, and the ledger can go on from it.
pub fn state(bytes: &[u8]) {
    crate::state::accounting::Book::parse(bytes).weeks();
    let records = journal::records_in(bytes).into_iter().chain(Record::from_xattr(bytes));
    let holds = records.map(|record| {
        assert_eq!(Record::from_xattr(&record.clone().into_xattr()).as_ref(), Some(&record));
        record.hold
    });
    let place = |cpu| CpuInfo { cpu, core: cpu & !1, node: (cpu / 4).into() };
    let node = Node {
        topology: (0..8).map(place).collect(),
        pool: (1..8).collect(),
        memory: Memory::normal(1 << 30),
        ..Node::default()
    };
    let (mut ledger, _) = Ledger::open(node, holds.collect(), Moment(1));
    let ids: Vec<_> = ledger.holds().iter().map(|hold| hold.id).collect();
    for (id, hours) in ids.into_iter().zip(1..) {
        for hold in ledger.holds() {
            explain::obstacles(&ledger, &Viewer::STRANGER, hold);
            explain::request(&hold.request);
        }
        for input in [Input::Tick, Input::drain(id, Cause::Exited), Input::Vacated(id)] {
            ledger.apply(Moment(1) + Duration::from_hours(hours), input);
        }
    }
}

/// No text names a cgroup outside the hierarchy, and the kernel's own tables are read whatever is in them.
pub fn cgroup_path(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let root = text.parse::<RootName>().ok().map(|name| name.to_string().into());
    for path in root.into_iter().chain(crate::kubernetes::nri::fuzz::cgroup(&text)) {
        let mut parts = path.components().peekable();
        assert!(parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_))));
    }
    let membership = Membership(text.into_owned());
    let root = Cgroup::root(Default::default(), &RootName::default());
    let _ = (root.hold_of(&membership), membership.v1("memory"), membership.is_slurm_step_daemon());
    let table = mounts::parse(bytes);
    for mount in &table {
        mounts::extents(&table, mount.id, &mount.point);
        mounts::extents_at(&table, &mount.point.join(Path::new("beneath")));
    }
}

/// What is printed is one line that a terminal only shows, and JSON keeps its meaning.
pub fn text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let json = printable_json(&serde_json::to_string(&text).unwrap());
    assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    assert!(!(printable(&text) + &json).contains(|c: char| c.is_control() || c == '\u{202e}'));
    assert!(crate::util::text::clip(&text, 9).chars().count() <= 12);
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The fuzzers' seeds, and all that they have found, each whole and cut short.
    #[test]
    fn the_corpus_passes() {
        let targets = [
            ("cgroup_path", cgroup_path as fn(&[u8])),
            ("config", config),
            ("cpu_list", cpu_list),
            ("duration", duration),
            ("nri", nri),
            ("state", state),
            ("text", text),
        ];
        for (name, target) in targets {
            let dir = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fuzz/seeds").join(name);
            for file in std::fs::read_dir(dir).unwrap() {
                let bytes = std::fs::read(file.unwrap().path()).unwrap();
                (0..=16).for_each(|part| target(&bytes[..bytes.len() * part / 16]));
            }
        }
    }
}
