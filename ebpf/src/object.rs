//! The embedded object, adapted to the running kernel.

use std::path::PathBuf;

use aya::maps::Map;
use aya::programs::{BtfTracePoint, Program};
use aya::{Btf, Ebpf, EbpfLoader, Endianness};

use crate::btf::Types;
use crate::pins::Pins;
use crate::{Error, during};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../probes/probes.o");
const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// The file probes' maps, which outlast the agent.
const PINNED_MAPS: [&str; 4] = ["FOLLOWED", "FILES", "CLOSES", "NOTES"];

/// Each global of the probes, and the struct and field whose offset it is.
const OFFSETS: [(&str, &str, &str); 5] = [
    ("CGROUP_KN", "cgroup", "kn"),
    ("KERNFS_NODE_ID", "kernfs_node", "id"),
    ("FILE_INODE", "file", "f_inode"),
    ("INODE_MODE", "inode", "i_mode"),
    ("INODE_RDEV", "inode", "i_rdev"),
];

/// The sizes of the probes' maps, and where they belong.
#[derive(Clone, Debug)]
pub struct Settings {
    pub cgroups: u32,
    /// Device nodes guarded, and followed, at once.
    pub device_nodes: u32,
    /// Bytes in the ring buffer, rounded up to a power of two pages. An event takes 24.
    pub ring_bytes: u32,
    /// Open files of followed nodes.
    pub open_files: u32,
    /// How deep a job's cgroup is, the top being 0.
    pub job_level: u32,
    /// A directory in bpffs for the file probes. Those already in it are taken over, with their sizes.
    pub pins: Option<PathBuf>,
}

/// The maps, created, and the programs, not yet in the kernel.
///
/// This holds the kernel's BTF, which is large. Take the parts you need and drop it.
pub struct Probes {
    pub(crate) ebpf: Ebpf,
    pub(crate) btf: Btf,
    pub(crate) pins: Option<Pins>,
}

impl Probes {
    pub fn load(settings: Settings) -> Result<Self, Error> {
        let unreadable =
            |cause: &dyn std::fmt::Display| Error::Btf(format!("{KERNEL_BTF}: {cause}"));
        let blob = std::fs::read(KERNEL_BTF).map_err(|error| unreadable(&error))?;
        let types = Types::parse(&blob).ok_or_else(|| unreadable(&"unknown format"))?;
        let mut globals = vec![("JOB_LEVEL", u64::from(settings.job_level))];
        for (global, name, field) in OFFSETS {
            let missing = || unreadable(&format!("struct {name} has no field {field}"));
            globals.push((global, types.offset(name, field).ok_or_else(missing)?));
        }

        let mut loader = EbpfLoader::new();
        for (global, offset) in &globals {
            loader.override_global(global, offset, true);
        }
        loader.map_max_entries("WATCHED", settings.cgroups);
        loader.map_max_entries("OWNERS", settings.device_nodes);
        loader.map_max_entries("EVENTS", settings.ring_bytes);
        loader.map_max_entries("FOLLOWED", settings.device_nodes);
        loader.map_max_entries("NOTES", settings.device_nodes.saturating_add(2));
        loader.map_max_entries("FILES", settings.open_files);
        let pins = settings.pins.as_deref().map(Pins::prepare).transpose()?;
        if let Some(pins) = &pins {
            for name in PINNED_MAPS {
                loader.map_pin_path(name, pins.path(name));
            }
        }
        let ebpf = loader.load(OBJECT).map_err(during("creating the BPF maps"))?;
        // The loader has its own copy of the BTF.
        drop(loader);
        let btf = Btf::parse(&blob, Endianness::default()).map_err(|error| unreadable(&error))?;
        Ok(Self { ebpf, btf, pins })
    }

    pub(crate) fn take_map<M>(&mut self, name: &'static str) -> Result<M, Error>
    where
        M: TryFrom<Map, Error: std::error::Error + 'static>,
    {
        self.ebpf.take_map(name).ok_or_else(|| absent(name))?.try_into().map_err(during(name))
    }

    /// The program stays attached for as long as the link lives.
    pub(crate) fn attach_tracepoint(
        &mut self,
        name: &'static str,
        tracepoint: &str,
    ) -> Result<impl Send + use<>, Error> {
        let program: &mut BtfTracePoint = program(&mut self.ebpf, name)?;
        program.load(tracepoint, &self.btf).map_err(during("loading a tracepoint program"))?;
        let link = program.attach().and_then(|id| program.take_link(id));
        link.map_err(during("attaching to a tracepoint"))
    }
}

pub(crate) fn program<'e, P>(ebpf: &'e mut Ebpf, name: &'static str) -> Result<&'e mut P, Error>
where
    &'e mut P: TryFrom<&'e mut Program>,
{
    ebpf.program_mut(name).and_then(|program| program.try_into().ok()).ok_or_else(|| absent(name))
}

fn absent(name: &'static str) -> Error {
    Error::Refused { step: name, cause: "not in the probe object; rebuild it".to_owned() }
}
