//! The agent on Kubernetes, by its number of pods: a decision, its memory, and the time to restart.
//!
//! Each pod has a real cgroup with a process in it.

use std::fs;
use std::os::unix::net::UnixListener;
use std::time::{Duration, Instant};

use holdover_tests::{Crowd, Node, Plan, Signal};

use crate::footprint::{RESTARTS, resident};
use crate::runtime::{Pod, Runtime, api_server};
use crate::stats::{case, compare, rounds};

struct Scene {
    runtime: Runtime,
    listener: UnixListener,
    /// The last of them comes and goes.
    pods: Vec<Pod>,
    _crowd: Crowd,
    node: Node,
}

impl Scene {
    fn with(count: usize) -> Self {
        let wrapper = r#"set -- "$@" --kubernetes guard --node-name node
            exec env -u http_proxy -u https_proxy -u HTTP_PROXY -u HTTPS_PROXY KUBECONFIG={dir}/kubeconfig"#;
        let config = "kubernetes = { nri_socket = '{dir}/nri', kubelet_dir = '{dir}' }".to_owned();
        let mut node =
            Node::prepare(Plan { config, wrapper: wrapper.to_owned(), ..Plan::default() });
        let (top, crowd) = (node.spare_cgroup(None), Crowd::of(count));
        let pod = |n| Pod {
            name: format!("{n:032x}"),
            cgroup: format!("/{}.spare/burstable/pod{n}", node.cgroup_root()),
        };
        let pods: Vec<_> = (0..=count).map(pod).collect();
        (0..=count)
            .for_each(|n| fs::create_dir_all(format!("{top}/burstable/pod{n}/main")).unwrap());
        for (n, pid) in crowd.pids().enumerate() {
            fs::write(format!("{top}/burstable/pod{n}/main/cgroup.procs"), pid.to_string())
                .unwrap();
        }
        fs::write(node.path("kubeconfig"), api_server(&pods)).unwrap();
        let listener = UnixListener::bind(node.path("nri")).unwrap();
        node.spawn_agent();
        let runtime = Runtime::accept(&listener, &pods[..count]);
        Self { runtime, listener, pods, _crowd: crowd, node }
    }

    fn decide(&mut self) -> Duration {
        let pod = self.pods.last().unwrap();
        self.runtime.tell("RunPodSandbox", pod);
        // A runtime has milliseconds of its own work between two calls.
        std::thread::sleep(Duration::from_millis(5));
        let began = Instant::now();
        self.runtime.tell("CreateContainer", pod);
        let took = began.elapsed();
        self.runtime.tell("StopPodSandbox", pod);
        std::thread::sleep(Duration::from_millis(5));
        took
    }

    /// Until it has decided on a container again.
    fn restart(&mut self) -> Duration {
        self.node.stop_agent(Signal::SIGKILL);
        let (began, (new, running)) = (Instant::now(), self.pods.split_last().unwrap());
        self.node.spawn_agent();
        self.runtime = Runtime::accept(&self.listener, running);
        self.runtime.tell("CreateContainer", new);
        let took = began.elapsed();
        self.runtime.tell("StopPodSandbox", new);
        took
    }
}

pub fn run() {
    let mut scenes = [250, 2500].map(Scene::with);
    for scene in &mut scenes {
        scene.decide();
        assert_eq!(scene.node.holds().len(), scene.pods.len() - 1);
        scene.restart();
    }
    std::thread::sleep(Duration::from_secs(2));
    let name = |scene: &Scene| format!("{} pods", scene.pods.len() - 1);
    let cases = scenes.iter_mut().map(|scene| case(&name(scene), |_| scene.decide()));
    compare("CreateContainer, from the call to its reply", rounds() * 5, cases.collect());
    scenes
        .iter()
        .for_each(|scene| println!("resident with {}: {}", name(scene), resident(&scene.node)));
    let cases = scenes.iter_mut().map(|scene| case(&name(scene), |_| scene.restart()));
    compare("A restart, until the first decision", RESTARTS, cases.collect());
}
