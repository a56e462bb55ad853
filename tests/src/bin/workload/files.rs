//! What a workload can do with a file.
//!
//! | Word | It |
//! | --- | --- |
//! | `open=PATH` | Keeps the file open |
//! | `write=PATH` | Keeps it open for writing, and makes it if need be |
//! | `share=PATH` | Keeps it mapped shared and writable, and closes it |
//! | `lend=PATH` | As `send`, open for writing |
//! | `thread=PATH` | Keeps it open in a thread with a descriptor table of its own |
//! | `sibling=PATH` | Shares its descriptors with another process. Once the trace has a `go` file, that opens it, removes `go` and exits. |
//! | `map=PATH` | Keeps it mapped, and closes it |
//! | `uring=PATH` | Keeps it registered with io_uring, and closes it |
//! | `name=PATH` | Keeps an `O_PATH` descriptor of it |
//! | `vfio=GROUP` | Takes the group's device, and keeps only that, registered with io_uring |
//! | `send=PATH` | Opens it, sends it to the mailbox beside the trace, and closes it |
//! | `mailbox=HOW` | Makes that mailbox, and keeps what comes as `open`, `map` or `uring` would, or `unread` |
//! | `append=PATH` | Opens it, adds a byte and closes it, 20 times a second, so that a file server has each write |
//! | `jam=PATH` | Writes to it for ever, plainly and through a mapping, while it maps and unmaps |

use std::fs::{self, File};
use std::io::{IoSlice, IoSliceMut, Write};
use std::mem::forget;
use std::num::NonZeroUsize;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::os::unix::net::UnixDatagram;
use std::path::Path;
use std::time::Duration;

use holdover_tests::{Trace, until_true};
use nix::sched::{CloneFlags, unshare};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};
use nix::sys::socket::{ControlMessage, ControlMessageOwned, MsgFlags, recvmsg, sendmsg};

const PAGE: NonZeroUsize = NonZeroUsize::new(4096).unwrap();

pub fn act(how: &str, path: &str, trace: &Trace) {
    let mailbox = trace.0.with_file_name("mailbox");
    match how {
        "name" => forget(File::options().read(true).custom_flags(libc::O_PATH).open(path).unwrap()),
        "thread" => {
            let (path, (done, opened)) = (path.to_owned(), std::sync::mpsc::channel());
            std::thread::spawn(move || {
                unshare(CloneFlags::CLONE_FILES).unwrap();
                forget(File::open(path).unwrap());
                done.send(()).unwrap();
                loop {
                    std::thread::park();
                }
            });
            opened.recv().unwrap();
        }
        "append" => {
            let path = path.to_owned();
            std::thread::spawn(move || {
                loop {
                    let file = File::options().create(true).append(true).open(&path);
                    file.unwrap().write_all(b"x").unwrap();
                    std::thread::sleep(Duration::from_millis(50));
                }
            });
        }
        "sibling" => sibling(path, &trace.0.with_extension("go")),
        "vfio" => keep("uring", vfio_device(path)),
        "write" => forget(writable(path)),
        // SAFETY: the kernel chooses the address, and the mapping is never used.
        "share" => drop(
            unsafe {
                mmap(None, PAGE, ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED, writable(path), 0)
            }
            .unwrap(),
        ),
        "send" | "lend" => {
            let file = if how == "send" { File::open(path).unwrap() } else { writable(path) };
            let socket = UnixDatagram::unbound().unwrap();
            socket.connect(mailbox).unwrap();
            let rights = [ControlMessage::ScmRights(&[file.as_raw_fd()])];
            sendmsg::<()>(
                socket.as_raw_fd(),
                &[IoSlice::new(b"x")],
                &rights,
                MsgFlags::empty(),
                None,
            )
            .unwrap();
        }
        "mailbox" if path == "unread" => forget(UnixDatagram::bind(mailbox).unwrap()),
        "mailbox" => {
            let (socket, how) = (UnixDatagram::bind(&mailbox).unwrap(), path.to_owned());
            std::thread::spawn(move || {
                keep(&how, receive(&socket));
                fs::remove_file(mailbox).unwrap();
                loop {
                    std::thread::park();
                }
            });
        }
        "jam" => jam(path),
        _ => keep(how, File::open(path).unwrap()),
    }
}

fn sibling(path: &str, go: &Path) {
    // SAFETY: with no stack this is a fork, and there is only one thread. No signal tells of the child's exit.
    if unsafe { libc::syscall(libc::SYS_clone, libc::CLONE_FILES, 0, 0, 0, 0) } == 0 {
        until_true("it is told to go", || go.exists());
        forget(File::open(path).unwrap());
        fs::remove_file(go).unwrap();
        std::process::exit(0);
    }
}

fn writable(path: &str) -> File {
    File::options().read(true).write(true).create(true).truncate(false).open(path).unwrap()
}

fn keep(how: &str, file: File) {
    match how {
        "open" => forget(file),
        // SAFETY: the kernel chooses the address, and the mapping is never read.
        "map" => drop(
            unsafe { mmap(None, PAGE, ProtFlags::PROT_READ, MapFlags::MAP_SHARED, file, 0) }
                .unwrap(),
        ),
        "uring" => {
            const REGISTER_FILES: u32 = 2;
            let (mut params, fd) = ([0_u64; 15], file.as_raw_fd());
            // SAFETY: `params` is as long as `io_uring_params`, and `fd` is the one descriptor promised.
            let registered = unsafe {
                let ring = libc::syscall(libc::SYS_io_uring_setup, 1, params.as_mut_ptr());
                libc::syscall(libc::SYS_io_uring_register, ring, REGISTER_FILES, &raw const fd, 1)
            };
            assert_eq!(registered, 0, "{}", std::io::Error::last_os_error());
        }
        _ => panic!("unknown behaviour {how}"),
    }
}

fn receive(socket: &UnixDatagram) -> File {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message =
        recvmsg::<()>(socket.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::empty()).unwrap();
    let Some(ControlMessageOwned::ScmRights(fds)) = message.cmsgs().unwrap().next() else {
        panic!("no file came")
    };
    // SAFETY: the kernel has just made this descriptor, and nothing else owns it.
    unsafe { File::from_raw_fd(fds[0]) }
}

/// The device's file keeps its group open, though it is no node and procfs shows no group.
fn vfio_device(group: &str) -> File {
    const SET_IOMMU: u32 = 0x3b66;
    const SET_CONTAINER: u32 = 0x3b68;
    const GET_DEVICE_FD: u32 = 0x3b6a;
    const TYPE1_V2: usize = 3;
    let members = format!("/sys/kernel/iommu_groups/{}/devices", group.rsplit('/').next().unwrap());
    let address = fs::read_dir(members).unwrap().next().unwrap().unwrap().file_name();
    let address = std::ffi::CString::new(address.into_encoded_bytes()).unwrap();
    let [group, container] = [group, "/dev/vfio/vfio"]
        .map(|path| File::options().read(true).write(true).open(path).unwrap());
    let (group, container) = (group.as_raw_fd(), container.as_raw_fd());
    let checked = |result: i32| {
        assert!(result >= 0, "{}", std::io::Error::last_os_error());
        result
    };
    // SAFETY: each request gets the argument that it takes, and the last returns a new descriptor.
    unsafe {
        checked(libc::ioctl(group, SET_CONTAINER as _, &raw const container));
        checked(libc::ioctl(container, SET_IOMMU as _, TYPE1_V2));
        File::from_raw_fd(checked(libc::ioctl(group, GET_DEVICE_FD as _, address.as_ptr())))
    }
}

/// On a frozen filesystem this leaves threads in D state, one of them with the address space locked.
fn jam(path: &str) {
    let (plain, mapped) = (writable(path), writable(path));
    plain.set_len(PAGE.get() as u64).unwrap();
    let forever = |work: Box<dyn Fn() + Send>| {
        std::thread::spawn(move || {
            loop {
                work();
                std::thread::sleep(Duration::from_millis(5));
            }
        })
    };
    forever(Box::new(move || plain.write_all_at(b"x", 0).unwrap()));
    for writes in [true, false] {
        let file = mapped.try_clone().unwrap();
        // SAFETY: it writes one byte within a page that it has just mapped, and then unmaps that page.
        forever(Box::new(move || unsafe {
            let page =
                mmap(None, PAGE, ProtFlags::PROT_WRITE, MapFlags::MAP_SHARED, &file, 0).unwrap();
            if writes {
                page.cast::<u8>().write_volatile(1);
            }
            munmap(page, PAGE.get()).unwrap();
        }));
    }
}
