//! The agent on Kubernetes, by its number of pods: a decision, its memory, and the time to restart.

use std::cell::RefCell;
use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use crate::footprint::{RESTARTS, resident};
use crate::scene::Scene;
use crate::stats::{Turn, case, compare, rounds};

const SIZES: [usize; 2] = [250, 2500];

/// What this machine takes to wake an idle thread, and then its caller.
fn echo() -> (String, Turn<'static>) {
    let (mut near, far) = UnixStream::pair().unwrap();
    std::thread::spawn(move || std::io::copy(&mut &far, &mut &far));
    case("the floor: an echo", move |_| {
        std::thread::sleep(Duration::from_millis(5));
        let began = Instant::now();
        near.write_all(&[0]).and_then(|()| near.read_exact(&mut [0])).unwrap();
        began.elapsed()
    })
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
        cases.chain([echo()]).collect(),
    );
    for scene in &scenes {
        let [agent, supervisor] = [scene.agent(), scene.node.agent_pid()].map(resident);
        println!("resident with {}: {agent}, and the supervisor {supervisor}", name(scene));
    }
    let cases = scenes.iter_mut().map(|scene| case(&name(scene), |_| scene.restart()));
    compare("A restart, until the first decision", RESTARTS, cases.collect());
}

/// One size at a time, because on cgroup v1 each write walks every cpuset of the machine.
pub fn exclusive() {
    for count in SIZES {
        let scene = RefCell::new(Scene::with(count));
        let cases = vec![
            case("the floor: the writes alone", |_| scene.borrow().move_by_hand()),
            case("holdover", |_| scene.borrow_mut().decide(true)),
        ];
        let title = format!("CreateContainer that takes a CPU from {count} others");
        compare(&title, rounds().div_ceil(10), cases);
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
