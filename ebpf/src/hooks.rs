//! A pair of programs on every file's open and release. They cost the whole node, so they are attached at first need.

use std::os::fd::{AsFd, AsRawFd};

use aya::programs::links::{FdLink, PinnedLink};
use aya::programs::{FEntry, ProgramInfo};

use crate::object::program;
use crate::pins::Pins;
use crate::{Error, Probes, during};

/// Releases are watched before any open is.
const FUNCTIONS: [&str; 2] = ["security_file_free", "security_file_open"];

pub(crate) struct FileHooks {
    pins: Option<Pins>,
    /// In the order of [`FUNCTIONS`].
    programs: Vec<(&'static str, FEntry)>,
    /// Kept though they are pinned. Else removing the pins would detach the programs, and their list would stay empty.
    links: Vec<FdLink>,
}

impl FileHooks {
    /// Takes over the programs that an earlier agent pinned, or loads new ones.
    pub fn load(
        probes: &mut Probes,
        names: [&'static str; 2],
        pins: Option<Pins>,
    ) -> Result<Self, Error> {
        let (mut programs, mut links) = (Vec::new(), Vec::new());
        for (name, function) in names.into_iter().zip(FUNCTIONS) {
            let info = match pins.as_ref().filter(|pins| pins.are_whole()) {
                Some(pins) => {
                    let link = PinnedLink::from_pin(pins.link(name));
                    links.push(link.map_err(during("opening a pinned link"))?.into());
                    ProgramInfo::from_pin(pins.path(name))
                }
                None => {
                    let program: &mut FEntry = program(&mut probes.ebpf, name)?;
                    program.load(function, &probes.btf).and_then(|()| program.info())
                }
            };
            // SAFETY: it has just been loaded as an fentry program, or was pinned as one.
            let own = info.and_then(|info| unsafe { FEntry::from_program_info(info, name.into()) });
            programs.push((name, own.map_err(during("loading an fentry program"))?));
        }
        Ok(Self { pins, programs, links })
    }

    pub fn is_pinned(&self) -> bool {
        self.pins.is_some()
    }

    pub fn attach(&mut self) -> Result<(), Error> {
        for (name, program) in self.programs.iter_mut().skip(self.links.len()) {
            let link = program.attach().and_then(|id| program.take_link(id));
            let mut link = FdLink::from(link.map_err(during("attaching an fentry program"))?);
            if let Some(pins) = &self.pins {
                let _ = std::fs::remove_file(pins.path(name));
                program.pin(pins.path(name)).map_err(during("pinning a program"))?;
                link = link.pin(pins.link(name)).map_err(during("pinning a link"))?.into();
            }
            self.links.push(link);
        }
        Ok(())
    }

    /// How many releases, and how many opens, the kernel has not run them for. aya does not pass these on.
    pub fn missed_runs(&self) -> Result<Vec<u64>, Error> {
        let step = "counting missed runs";
        let count = |(_, program): &(_, FEntry)| {
            let fd = program.fd().map_err(during(step))?.as_fd().as_raw_fd();
            let info =
                std::fs::read_to_string(format!("/proc/self/fdinfo/{fd}")).map_err(during(step))?;
            let count = info.lines().find_map(|line| line.strip_prefix("recursion_misses:"));
            count.unwrap_or_default().trim().parse().map_err(during(step))
        };
        self.programs.iter().map(count).collect()
    }
}

/// A command name as a probe has recorded it.
pub(crate) fn comm(padded: &[u8]) -> String {
    String::from_utf8_lossy(padded.split(|byte| *byte == 0).next().unwrap_or_default()).into_owned()
}
