//! An agent with a stand-in runtime, and pods that each have a real cgroup with a process in it.

use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use holdover_tests::{
    Crowd, Node, Plan, Signal, cpus, is_alive, proc_status, send, sh, until_true,
};

use crate::runtime::{Pod, Runtime, api_server};

const PATIENCE: Duration = Duration::from_secs(60);

pub struct Scene {
    runtime: Runtime,
    pub running: Vec<Pod>,
    /// These come and go.
    shared: Pod,
    exclusive: Pod,
    /// It has the same CPU, and the API server does not know it.
    forgotten: Pod,
    /// The hierarchies that the pods are in. The last has their cpusets.
    mounts: Vec<PathBuf>,
    listener: UnixListener,
    _crowd: Crowd,
    pub node: Node,
}

impl Scene {
    pub fn with(count: usize) -> Self {
        let wrapper = r#"set -- "$@" --kubernetes guard --node-name node
            exec env -u http_proxy -u https_proxy -u HTTP_PROXY -u HTTPS_PROXY KUBECONFIG={dir}/kubeconfig"#;
        let config = "kubernetes = { nri_socket = '{dir}/nri', kubelet_dir = '{dir}' }".to_owned();
        let mut node =
            Node::prepare(Plan { config, wrapper: wrapper.to_owned(), ..Plan::default() });
        let pod = |n: usize, class: &str, cpu| Pod {
            name: format!("{n:032x}"),
            cgroup: format!("/{}.spare/{class}/pod{n}", node.cgroup_root()),
            cpu,
        };
        let mut pods = Vec::from_iter((0..=count).map(|n| pod(n, "burstable", None)));
        pods.extend([1, 2].map(|n| pod(count + n, "guaranteed", Some(node.cpu))));
        let crowd = Crowd::of(count);
        let mounts = populate(&node, &pods, &crowd);
        let forgotten = pods.pop().unwrap();
        fs::write(node.path("kubeconfig"), api_server(&pods)).unwrap();
        let listener = UnixListener::bind(node.path("nri")).unwrap();
        node.spawn_agent();
        let (exclusive, shared) = (pods.pop().unwrap(), pods.pop().unwrap());
        let runtime = Runtime::accept(&listener, &pods);
        let scene = Self {
            runtime,
            running: pods,
            shared,
            exclusive,
            forgotten,
            mounts,
            listener,
            _crowd: crowd,
            node,
        };
        scene.await_start(scene.log());
        soon("it has taken on every pod", || scene.node.holds().len() == count);
        scene
    }

    pub fn decide(&mut self, exclusive: bool) -> Duration {
        let pod = if exclusive { &self.exclusive } else { &self.shared };
        self.runtime.tell("RunPodSandbox", pod);
        // A runtime has milliseconds of its own work between two calls.
        std::thread::sleep(Duration::from_millis(5));
        let began = Instant::now();
        while let Err(refusal) = self.runtime.ask("CreateContainer", pod) {
            let may_retry = exclusive && refusal.contains("too busy") && began.elapsed() < PATIENCE;
            assert!(may_retry, "{refusal}");
            println!("refused as too late");
            // The kubelet waits for seconds. This waits only until the agent has caught up.
            self.node.holds();
        }
        let took = began.elapsed();
        self.runtime.tell("StopPodSandbox", pod);
        if exclusive {
            // Giving the CPU back takes as long again, and is no part of the next turn.
            self.node.holds();
        }
        std::thread::sleep(Duration::from_millis(5));
        took
    }

    /// The same moves with no agent: each shared container's cpuset is written and read back.
    pub fn move_by_hand(&self) -> Duration {
        let is_hybrid = self.mounts.len() > 1;
        let effective = if is_hybrid { "cpuset.effective_cpus" } else { "cpuset.cpus.effective" };
        let dirs = Vec::from_iter(self.running.iter().map(|pod| self.cpuset_of(pod)));
        let all = fs::read_to_string(dirs[0].join(effective)).unwrap();
        let others = cpus(all.trim()).into_iter().filter(|cpu| *cpu != self.node.cpu);
        let others = others.map(|cpu| cpu.to_string()).collect::<Vec<_>>().join(",");
        let [took, _] = [others, all].map(|list| {
            let began = Instant::now();
            for dir in &dirs {
                fs::write(dir.join("cpuset.cpus"), &list).unwrap();
                fs::read(dir.join(effective)).unwrap();
            }
            began.elapsed()
        });
        took
    }

    /// The same by one write, to the cgroup above them all. Only cgroup v2 allows that.
    pub fn move_parent(&self) -> Option<Duration> {
        let [mount] = &self.mounts[..] else { return None };
        let parent = mount.join(&self.running[0].cgroup[1..]).with_file_name("cpuset.cpus");
        let all = fs::read(parent.with_extension("cpus.effective")).unwrap();
        let began = Instant::now();
        fs::write(&parent, format!("0-{}", self.node.cpu - 1)).unwrap();
        let took = began.elapsed();
        fs::write(&parent, all).unwrap();
        Some(took)
    }

    fn cpuset_of(&self, pod: &Pod) -> PathBuf {
        pod.container_cgroup(self.mounts.last().unwrap())
    }

    /// The supervisor's child.
    pub fn agent(&self) -> u32 {
        sh(&format!("pgrep -P {}", self.node.agent_pid())).trim().parse().unwrap()
    }

    /// Reads only what is new of the log. It has a line for each pod, and reading it all would slow the start.
    fn await_start(&self, mut log: File) {
        let mut unread = Vec::new();
        soon("the agent starts", || {
            log.read_to_end(&mut unread).unwrap();
            let whole = unread.iter().rposition(|byte| *byte == b'\n').unwrap_or(0);
            String::from_utf8_lossy(unread.drain(..whole).as_slice()).contains("is ready")
        });
    }

    fn log(&self) -> File {
        File::open(self.node.path("log")).unwrap()
    }

    /// From the agent's death until the next one has decided on a container.
    pub fn restart(&mut self) -> Duration {
        // The supervisor would wait for as much after the last start.
        std::thread::sleep(Duration::from_secs(2));
        let (agent, mut log) = (self.agent(), self.log());
        log.seek(SeekFrom::End(0)).unwrap();
        let began = Instant::now();
        send(agent, Signal::SIGKILL);
        self.await_start(log);
        self.runtime.tell("CreateContainer", &self.shared);
        let took = began.elapsed();
        self.runtime.tell("StopPodSandbox", &self.shared);
        took
    }

    /// Two pods get one CPU while both processes are dead. From the supervisor's start until the kernel has the forgotten one elsewhere.
    pub fn end_overlap(mut self) -> Duration {
        let agent = self.agent();
        self.node.stop_agent(Signal::SIGKILL);
        until_true("the agent has ended too", || !is_alive(agent));
        let (both, cpu) = (Crowd::of(2), self.node.cpu);
        let pids = Vec::from_iter(both.pids());
        for (pod, pid) in [&self.forgotten, &self.exclusive].into_iter().zip(&pids) {
            fs::write(self.cpuset_of(pod).join("cpuset.cpus"), cpu.to_string()).unwrap();
            for dir in self.mounts.iter().map(|mount| pod.container_cgroup(mount)) {
                fs::write(dir.join("cgroup.procs"), pid.to_string()).unwrap();
            }
        }
        let allowed = |pid| cpus(&proc_status(pid, "Cpus_allowed_list").unwrap());
        assert_eq!([allowed(pids[0]), allowed(pids[1])], [[cpu], [cpu]]);
        self.running.extend([self.forgotten, self.exclusive]);

        // The runtime waits for the reply to its list, which may come after the move.
        let (began, forgotten) = (Instant::now(), pids[0]);
        let watcher = std::thread::spawn(move || {
            soon("the overlap ends", || !allowed(forgotten).contains(&cpu));
            began.elapsed()
        });
        self.node.spawn_agent();
        let _runtime = Runtime::accept(&self.listener, &self.running);
        let took = watcher.join().unwrap();
        assert_eq!(allowed(pids[1]), [cpu]);
        took
    }
}

/// The usual wait doubles its pauses, which would round a time up.
fn soon(what: &str, mut check: impl FnMut() -> bool) {
    let began = Instant::now();
    while !check() {
        assert!(began.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// Gives each pod's container a cgroup with a cpuset, and a process for as long as the crowd lasts. Returns the hierarchies.
fn populate(node: &Node, pods: &[Pod], crowd: &Crowd) -> Vec<PathBuf> {
    let mut tops = vec![node.spare_cgroup(None)];
    let is_hybrid = !sh("findmnt -t cgroup -O cpuset || true").is_empty();
    if is_hybrid {
        tops.push(node.spare_cgroup(Some("cpuset")));
        sh(&format!(
            "cd {}; cp ../cpuset.cpus ../cpuset.mems .; echo 1 >cgroup.clone_children",
            tops[1]
        ));
    }
    let mounts = Vec::from_iter(tops.iter().map(|top| Path::new(top).parent().unwrap().to_owned()));
    for mount in &mounts {
        let mut pids = crowd.pids();
        for pod in pods {
            let dir = pod.container_cgroup(mount);
            fs::create_dir_all(&dir).unwrap();
            let above: Vec<_> = dir.ancestors().skip(1).take(4).collect();
            for above in above.into_iter().rev().filter(|_| !is_hybrid) {
                fs::write(above.join("cgroup.subtree_control"), "+cpuset").unwrap();
            }
            if let Some(pid) = pids.next() {
                fs::write(dir.join("cgroup.procs"), pid.to_string()).unwrap();
            }
        }
    }
    mounts
}
