//! The node's processes, as the kernel's iterators list them.

use std::io::{ErrorKind, Read};
use std::os::unix::fs::MetadataExt;
use std::slice::from_ref;
use std::sync::{Mutex, PoisonError};

use aya::programs::Iter;

use crate::object::program;
use crate::{DeviceNumber, Error, Probes, WrittenFile, abi, during};

/// The inode that the first pid namespace always has.
const FIRST_PID_NAMESPACE: u64 = 0xefff_fffc;
/// A read ends only when it has this many records, and each read shows progress.
const RECORDS_PER_READ: usize = 256;

// SAFETY: both are `repr(C)` with no padding, and any bytes are valid for their integers.
unsafe impl aya::Pod for abi::Thread {}
// SAFETY: as above.
unsafe impl aya::Pod for abi::NodeUse {}

/// A user's process.
#[derive(Clone, Copy, Debug)]
pub struct Process {
    pub pid: u32,
    /// When it was started, in nanoseconds on `CLOCK_MONOTONIC`.
    pub born: u64,
    /// It rises with each exec.
    pub execs: u64,
    /// `None` while it runs, and if another process can change its descriptors or its mappings.
    pub activity: Option<Activity>,
}

/// While this and its execs stay the same, no thread of a process has run, so it has got no descriptor and no mapping.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Activity {
    threads: u32,
    /// When the last of them was started.
    newest: u64,
    switches: u64,
}

/// A device node that a process has open or mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NodeUse {
    pub node: DeviceNumber,
    pub pid: u32,
    /// `None` for a mapping.
    pub fd: Option<u32>,
}

/// They are attached to nothing, and cost nothing until they are read.
pub struct TaskIterators {
    threads: Mutex<Iter>,
    /// In this order, since a descriptor can become a mapping and not the reverse.
    uses: [Mutex<Iter>; 2],
    writes: [Mutex<Iter>; 2],
}

impl TaskIterators {
    pub fn load(probes: &mut Probes) -> Result<Self, Error> {
        let step = "loading an iterator";
        let namespace = std::fs::metadata("/proc/self/ns/pid").map_err(during(step))?;
        if namespace.ino() != FIRST_PID_NAMESPACE {
            return Err(Error::Refused { step, cause: "the node has a pid namespace".to_owned() });
        }
        if let Some(cause) = probes.iterators_lack.take() {
            return Err(Error::Btf(cause));
        }
        let mut load = |name: &'static str, kind| {
            let program: &mut Iter = program(&mut probes.ebpf, name)?;
            let info = program.load(kind, &probes.btf).and_then(|()| program.info());
            let own = info.and_then(|info| Iter::from_program_info(info, name.into()));
            own.map(Mutex::new).map_err(during(step))
        };
        Ok(Self {
            threads: load("list_threads", "task")?,
            uses: [load("list_open", "task_file")?, load("list_mapped", "task_vma")?],
            writes: [load("list_written", "task_file")?, load("list_written_maps", "task_vma")?],
        })
    }

    /// Every process but the kernel's own, by rising pid. It waits for none of them.
    pub fn processes(&self) -> Result<Vec<Process>, Error> {
        let mut threads: Vec<abi::Thread> = read(from_ref(&self.threads), || ())?;
        threads.sort_by_key(|thread| thread.pid);
        Ok(threads.chunk_by(|a, b| a.pid == b.pid).map(process).collect())
    }

    /// Every use of a device, from walks that go by rising pid and outrun any fork. It waits for each process's
    /// address space, and calls `on_progress` now and then.
    pub fn node_uses(&self, on_progress: impl Fn()) -> Result<Vec<NodeUse>, Error> {
        let node_use = |abi::NodeUse { node, pid, fd }| NodeUse {
            node: DeviceNumber::from_key(node),
            pid,
            fd: fd.try_into().ok(),
        };
        Ok(read(&self.uses, on_progress)?.into_iter().map(node_use).collect())
    }

    /// The same for regular files that are open for writing. Each names a process that has it, and not its opener.
    pub fn written_files(&self, on_progress: impl Fn()) -> Result<Vec<WrittenFile>, Error> {
        let files: Vec<abi::WrittenFile> = read(&self.writes, on_progress)?;
        Ok(files.into_iter().map(WrittenFile::from).collect())
    }
}

fn process(threads: &[abi::Thread]) -> Process {
    let (count, births) = (threads.len() as u32, threads.iter().map(|thread| thread.born));
    let activity = threads.iter().all(|thread| thread.sharers == count).then(|| Activity {
        threads: count,
        newest: births.clone().max().unwrap_or(0),
        switches: threads.iter().map(|thread| thread.switches).sum(),
    });
    let abi::Thread { pid, execs, .. } = threads[0];
    Process { pid, born: births.min().unwrap_or(0), execs, activity }
}

fn read<T: aya::Pod>(iterators: &[Mutex<Iter>], on_progress: impl Fn()) -> Result<Vec<T>, Error> {
    let step = "reading an iterator";
    let (mut bytes, mut buffer) = (Vec::new(), vec![0; RECORDS_PER_READ * size_of::<T>()]);
    for iterator in iterators {
        let link = {
            let mut program = iterator.lock().unwrap_or_else(PoisonError::into_inner);
            program.attach().and_then(|id| program.take_link(id)).map_err(during(step))?
        };
        let mut file = link.into_file().map_err(during(step))?;
        loop {
            match file.read(&mut buffer) {
                Ok(0) => break,
                Ok(length) => bytes.extend_from_slice(&buffer[..length]),
                // The kernel stops after a million items that have given no record.
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(during(step)(error)),
            }
            on_progress();
        }
    }
    // SAFETY: each chunk is as long as a `T`, which is valid for any bytes.
    let record = |chunk: &[u8]| unsafe { chunk.as_ptr().cast::<T>().read_unaligned() };
    Ok(bytes.chunks_exact(size_of::<T>()).map(record).collect())
}
