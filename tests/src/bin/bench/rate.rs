//! Empty jobs, each started when the last has returned.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use holdover_tests::Node;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use crate::stats::{case, compare, rounds};

const BURST: u32 = 20;

pub fn run() {
    let node = Node::start();
    let mut flock = Command::new("flock");
    flock.args([&node.path("lock"), "taskset", "-c", &node.cpu.to_string(), "true"]);
    let mut ours = node.command("run --cpus 1 -- true");
    let cgroup = format!("{}/job", node.spare_cgroup(None));
    let mut contenders: [(_, &mut dyn FnMut()); 4] = [
        ("flock + taskset", &mut || assert!(flock.status().unwrap().success())),
        ("holdover run", &mut || assert!(ours.status().unwrap().success())),
        ("the floor: a move to a new cgroup", &mut || floor(&cgroup)),
        ("for root alone: a start in one", &mut || start_inside(&cgroup)),
    ];
    for (title, jobs, pause) in
        [("One empty job of a burst", BURST, 0), ("One empty job on an idle node", 1, 100)]
    {
        let cases = contenders.iter_mut().map(|(name, job)| {
            case(name, move |_| {
                std::thread::sleep(Duration::from_millis(pause));
                let began = Instant::now();
                (0..jobs).for_each(|_| job());
                began.elapsed() / jobs
            })
        });
        for row in compare(title, rounds() / 4, cases.collect()).iter().filter(|_| jobs > 1) {
            println!("{}: {:.0} jobs a second", row.name, 1e3 / row.median);
        }
    }
}

/// The least that it takes to put another's process in a cgroup of its own. `cat` ends with its input.
fn floor(cgroup: &str) {
    let mut job = Command::new("cat").stdin(Stdio::piped()).spawn().unwrap();
    fs::create_dir(cgroup).unwrap();
    fs::write(format!("{cgroup}/cgroup.procs"), job.id().to_string()).unwrap();
    assert!(job.wait().unwrap().success());
    fs::remove_dir(cgroup).unwrap();
}

/// `CLONE_INTO_CGROUP` moves nothing. It takes the right to write to a cgroup above both the parent's and the child's.
fn start_inside(cgroup: &str) {
    const CLONE_INTO_CGROUP: u64 = 1 << 33;
    fs::create_dir(cgroup).unwrap();
    let (dir, mut args) = (File::open(cgroup).unwrap(), [0_u64; 11]);
    (args[0], args[4], args[10]) =
        (CLONE_INTO_CGROUP, libc::SIGCHLD as u64, dir.as_raw_fd() as u64);
    // SAFETY: that is `clone_args` for a fork into a cgroup. The child makes only system calls, which end it.
    let child = unsafe {
        let child = libc::syscall(libc::SYS_clone3, &raw const args, size_of_val(&args));
        if child == 0 {
            libc::execl(c"/bin/true".as_ptr(), c"true".as_ptr(), std::ptr::null::<libc::c_char>());
            libc::_exit(1);
        }
        child
    };
    assert!(child > 0, "{}", std::io::Error::last_os_error());
    let child = Pid::from_raw(child as i32);
    assert_eq!(waitpid(child, None), Ok(WaitStatus::Exited(child, 0)));
    fs::remove_dir(cgroup).unwrap();
}
