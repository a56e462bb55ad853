//! The agent on Kubernetes, by its number of pods: a decision, its memory, and the time to restart.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::footprint::{RESTARTS, resident};
use crate::scene::Scene;
use crate::stats::{Turn, case, compare, rounds};

const SIZES: [usize; 2] = [250, 2500];

/// What this machine takes to wake idle threads, and then their caller.
fn echo(name: &str, threads: usize) -> (String, Turn<'static>) {
    let mut call = relay(threads);
    case(name, move |_| {
        std::thread::sleep(Duration::from_millis(5));
        let began = Instant::now();
        call();
        began.elapsed()
    })
}

/// Sends a byte through so many threads, and back.
fn relay(threads: usize) -> Box<dyn FnMut() + Send> {
    if threads == 0 {
        return Box::new(|| ());
    }
    let ((mut near, mut far), mut next) = (UnixStream::pair().unwrap(), relay(threads - 1));
    std::thread::spawn(move || {
        while far.read_exact(&mut [0]).is_ok() {
            next();
            far.write_all(&[0]).unwrap();
        }
    });
    Box::new(move || near.write_all(&[0]).and_then(|()| near.read_exact(&mut [0])).unwrap())
}

pub fn run() {
    let mut scenes = SIZES.map(Scene::with);
    for scene in &mut scenes {
        scene.decide(false);
        assert_eq!(scene.node.holds().len(), scene.running.len());
        scene.restart();
    }
    std::thread::sleep(Duration::from_secs(2));
    let name = |scene: &Scene| format!("{} pods", scene.running.len());
    let cases = scenes.iter_mut().map(|scene| case(&name(scene), |_| scene.decide(false)));
    compare(
        "CreateContainer, from the call to its reply",
        rounds() * 5,
        [echo("an echo", 1), echo("an echo through three threads", 3)]
            .into_iter()
            .chain(cases)
            .collect(),
    );
    for scene in &scenes {
        let [agent, supervisor] = [scene.agent(), scene.node.agent_pid()].map(resident);
        println!("resident with {}: {agent}, and the supervisor {supervisor}", name(scene));
    }
    drop(scenes);
    // One agent at a time, as on a node: the kernel takes far longer to detach a probe that shares its tracepoint.
    for mut scene in SIZES.into_iter().map(Scene::with) {
        let cases = vec![case(&name(&scene), |_| scene.restart())];
        compare("A restart, until the first decision", RESTARTS, cases);
    }
}

/// One size at a time, because on cgroup v1 each write walks every cpuset of the machine.
pub fn exclusive() {
    for count in SIZES {
        let scene = RefCell::new(Scene::with(count));
        println!("\nThe first container that takes a CPU: {:.1?}", scene.borrow_mut().decide(true));
        let mut cases = vec![
            case("the floor: the writes alone", |_| scene.borrow().move_by_hand()),
            case("holdover", |_| scene.borrow_mut().decide(true)),
        ];
        if scene.borrow().move_parent().is_some() {
            cases
                .push(case("one write to their parent", |_| scene.borrow().move_parent().unwrap()));
        }
        let title = format!("CreateContainer that takes a CPU from {count} others");
        compare(&title, (rounds() / 10).max(5), cases);
    }
}

pub fn overlap() {
    for count in SIZES {
        // Each round needs a scene of its own, since the overlap's end is for good.
        let scene = RefCell::new(None);
        let cases = vec![
            case("the floor: moving the others", |_| {
                scene.borrow_mut().insert(Scene::with(count)).move_by_hand()
            }),
            case("holdover", |_| scene.take().unwrap().end_overlap()),
        ];
        let title =
            format!("An overlap among {count} pods, from the supervisor's start to its end");
        compare(&title, RESTARTS, cases);
    }
}
