//! The embedded object, adapted to the running kernel.

use std::path::PathBuf;

use aya::maps::Map;
use aya::programs::{BtfTracePoint, Program};
use aya::{Btf, Ebpf, EbpfLoader, Endianness};

use crate::btf::Types;
use crate::pins::Pins;
use crate::{Error, PinDirs, during};

static OBJECT: &[u8] = aya::include_bytes_aligned!("../probes/probes.o");
const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

/// How the names start by which the kernel's BTF knows what the programs attach to.
const ATTACH_POINTS: [&str; 3] = ["btf_trace_cgroup_", "security_file_", "bpf_iter_task"];

/// The maps that outlast the agent, by their directory.
const FILE_MAPS: [&str; 4] = ["FOLLOWED", "FILES", "CLOSES", "NOTES"];
const WRITE_MAPS: [&str; 3] = ["FILESYSTEMS", "HOLDS", "WRITTEN"];
const FENCE_MAPS: [&str; 3] = ["FENCED", "OCCUPIED", "ADMITTED"];

/// The programs of each directory, in the order in which they are attached.
pub(crate) const FILE_PROGRAMS: [&str; 2] = ["file_freed", "file_opened"];
pub(crate) const WRITE_PROGRAMS: [&str; 2] = ["write_freed", "write_opened"];
/// The last of the fence's.
pub(crate) const FENCE_FILTER: &str = "fence_devices";

/// Each global of the probes, and the struct and field whose offset it is.
const OFFSETS: [(&str, &str, &str); 14] = [
    ("CGROUP_KN", "cgroup", "kn"),
    ("KERNFS_NODE_ID", "kernfs_node", "id"),
    ("FILE_INODE", "file", "f_inode"),
    ("INODE_MODE", "inode", "i_mode"),
    ("INODE_RDEV", "inode", "i_rdev"),
    ("FILE_MODE", "file", "f_mode"),
    ("INODE_SB", "inode", "i_sb"),
    ("INODE_INO", "inode", "i_ino"),
    ("SB_DEV", "super_block", "s_dev"),
    ("TASK_TGID", "task_struct", "tgid"),
    ("TASK_LEADER", "task_struct", "group_leader"),
    ("TASK_START", "task_struct", "start_time"),
    ("SB_MAGIC", "super_block", "s_magic"),
    ("DENTRY_PARENT", "dentry", "d_parent"),
];
/// Those without which only the iterators fail.
const ITERATOR_OFFSETS: [(&str, &str, &str); 11] = [
    ("TASK_FLAGS", "task_struct", "flags"),
    ("TASK_ON_CPU", "task_struct", "on_cpu"),
    ("TASK_NVCSW", "task_struct", "nvcsw"),
    ("TASK_NIVCSW", "task_struct", "nivcsw"),
    ("TASK_EXECS", "task_struct", "self_exec_id"),
    ("TASK_FILES", "task_struct", "files"),
    ("TASK_MM", "task_struct", "mm"),
    ("FILES_USERS", "files_struct", "count"),
    ("MM_USERS", "mm_struct", "mm_users"),
    ("FILE_FLAGS", "file", "f_flags"),
    ("VMA_FILE", "vm_area_struct", "vm_file"),
];
/// The same for a field of a struct that is itself a field.
const NESTED_OFFSETS: [(&str, [(&str, &str); 2]); 2] = [
    ("FILE_DENTRY", [("file", "f_path"), ("path", "dentry")]),
    ("DENTRY_NAME", [("dentry", "d_name"), ("qstr", "name")]),
];

/// The sizes of the probes' maps, and where they belong.
#[derive(Clone, Debug)]
pub struct Settings {
    pub cgroups: u32,
    /// Device nodes guarded, and followed, at once.
    pub device_nodes: u32,
    /// Bytes in the ring buffer, rounded up to a power of two pages. An event takes 24.
    pub ring_bytes: u32,
    /// Open files of followed nodes, and again of followed filesystems.
    pub open_files: u32,
    /// How deep a job's cgroup is, the top being 0.
    pub job_level: u32,
    /// What is in them already is taken over, with its sizes.
    pub pins: PinDirs,
}

/// What the probes need of the running kernel's BTF. Reading it takes tens of milliseconds, and changes nothing.
pub struct KernelTypes {
    offsets: Vec<(&'static str, u64)>,
    /// A field that the iterators need, and this kernel does not have.
    iterators_lack: Option<String>,
    attach_points: Btf,
    /// It has parsed the BTF for itself.
    loader: EbpfLoader<'static>,
}

impl KernelTypes {
    pub fn read() -> Result<Self, Error> {
        let loader = std::thread::Builder::new().spawn(EbpfLoader::new);
        let loader = loader.map_err(during("starting a thread"))?;
        let unreadable =
            |cause: &dyn std::fmt::Display| Error::Btf(format!("{KERNEL_BTF}: {cause}"));
        let blob = std::fs::read(KERNEL_BTF).map_err(|error| unreadable(&error))?;
        let types = Types::parse(&blob).ok_or_else(|| unreadable(&"unknown format"))?;
        let offset = |(name, field)| {
            let lack = || format!("{KERNEL_BTF}: struct {name} has no field {field}");
            types.offset(name, field).ok_or_else(lack)
        };
        let required = |field| offset(field).map_err(Error::Btf);
        let (mut offsets, mut iterators_lack) = (Vec::new(), None);
        for (global, name, field) in OFFSETS {
            offsets.push((global, required((name, field))?));
        }
        for (global, [outer, inner]) in NESTED_OFFSETS {
            offsets.push((global, required(outer)? + required(inner)?));
        }
        for (global, name, field) in ITERATOR_OFFSETS {
            match offset((name, field)) {
                Ok(offset) => offsets.push((global, offset)),
                Err(lack) => iterators_lack = Some(lack),
            }
        }
        let attach_points = Btf::parse(&types.only(&ATTACH_POINTS), Endianness::default());
        let attach_points = attach_points.map_err(|error| unreadable(&error))?;
        let loader = loader.join().map_err(|_| unreadable(&"aya has failed on it"))?;
        Ok(Self { offsets, iterators_lack, attach_points, loader })
    }
}

/// The maps, created, and the programs, not yet in the kernel.
///
/// It is large. Take the parts you need and drop it.
pub struct Probes {
    pub(crate) ebpf: Ebpf,
    pub(crate) btf: Btf,
    pub(crate) iterators_lack: Option<String>,
    pub(crate) file_pins: Option<Pins>,
    pub(crate) write_pins: Option<Pins>,
    pub(crate) fence_pins: Option<Pins>,
}

impl Probes {
    pub fn load(types: KernelTypes, settings: Settings) -> Result<Self, Error> {
        let KernelTypes { offsets: mut globals, iterators_lack, attach_points: btf, loader } =
            types;
        globals.extend([
            ("JOB_LEVEL", u64::from(settings.job_level)),
            ("AGENT_PID", std::process::id().into()),
        ]);
        // From here on it borrows.
        let mut loader: EbpfLoader<'_> = loader;
        for (global, offset) in &globals {
            loader.override_global(global, offset, true);
        }
        loader.map_max_entries("WATCHED", settings.cgroups);
        loader.map_max_entries("OWNERS", settings.device_nodes);
        loader.map_max_entries("EVENTS", settings.ring_bytes);
        loader.map_max_entries("FOLLOWED", settings.device_nodes);
        loader.map_max_entries("NOTES", settings.device_nodes.saturating_add(2));
        loader.map_max_entries("FILES", settings.open_files);
        loader.map_max_entries("FILESYSTEMS", settings.cgroups);
        loader.map_max_entries("HOLDS", settings.cgroups);
        loader.map_max_entries("WRITTEN", settings.open_files);
        let PinDirs { files, writes, fence } = &settings.pins;
        for name in FENCE_MAPS.iter().filter(|_| fence.is_some()) {
            loader.map_max_entries(name, settings.cgroups);
        }
        let mut pin = |dir: &Option<PathBuf>, last, maps: &[&'static str]| {
            let Some(dir) = dir else { return Ok(None) };
            let pins = Pins::prepare(dir, last)?;
            for name in maps {
                loader.map_pin_path(name, pins.path(name));
            }
            Ok(Some(pins))
        };
        let file_pins = pin(files, FILE_PROGRAMS[1], &FILE_MAPS)?;
        let write_pins = pin(writes, WRITE_PROGRAMS[1], &WRITE_MAPS)?;
        let fence_pins = pin(fence, FENCE_FILTER, &FENCE_MAPS)?;
        let ebpf = loader.load(OBJECT).map_err(during("creating the BPF maps"))?;
        Ok(Self { ebpf, btf, iterators_lack, file_pins, write_pins, fence_pins })
    }

    pub(crate) fn take_map<M>(&mut self, name: &'static str) -> Result<M, Error>
    where
        M: TryFrom<Map, Error: std::error::Error + 'static>,
    {
        self.ebpf.take_map(name).ok_or_else(|| absent(name))?.try_into().map_err(during(name))
    }

    /// The program that is returned outlives this, and so do its links.
    pub(crate) fn load_tracepoint(
        &mut self,
        name: &'static str,
        tracepoint: &str,
    ) -> Result<BtfTracePoint, Error> {
        let program: &mut BtfTracePoint = program(&mut self.ebpf, name)?;
        let info = program.load(tracepoint, &self.btf).and_then(|()| program.info());
        // SAFETY: it has just been loaded as this kind of program.
        let own =
            info.and_then(|info| unsafe { BtfTracePoint::from_program_info(info, name.into()) });
        own.map_err(during("loading a tracepoint program"))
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
