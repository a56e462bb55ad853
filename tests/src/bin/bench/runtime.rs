//! Stand-ins for a container runtime and an API server: no kubelet here can run 2500 pods.
//!
//! Fields are written by their numbers in NRI's schema.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use prost::encoding::{bytes, uint64};
use serde_json::json;

const PLUGIN: u32 = 1;
const REQUEST: u8 = 1;
/// As a runtime splits a long list.
const PODS_IN_A_PART: usize = 500;

fn message(fields: &[(u32, &[u8])]) -> Vec<u8> {
    let mut all = Vec::new();
    fields.iter().for_each(|(number, value)| bytes::encode(*number, &value.to_vec(), &mut all));
    all
}

fn number(field: u32, value: u64) -> Vec<u8> {
    let mut all = Vec::new();
    uint64::encode(field, &value, &mut all);
    all
}

/// A pod with one container.
pub struct Pod {
    pub name: String,
    /// From the top of the hierarchy.
    pub cgroup: String,
    /// What it has to itself, as a Guaranteed pod. Else it is on the shared CPUs.
    pub cpu: Option<u32>,
}

impl Pod {
    pub fn container_cgroup(&self, mount: &Path) -> PathBuf {
        mount.join(&self.cgroup[1..]).join("main")
    }

    fn sandbox(&self) -> Vec<u8> {
        let name = self.name.as_bytes();
        message(&[
            (1, name),
            (2, name),
            (3, name),
            (4, b"default"),
            (8, &message(&[(3, self.cgroup.as_bytes())])),
        ])
    }

    fn container(&self, running: bool) -> Vec<u8> {
        let (id, path) = (format!("{}-main", self.name), format!("{}/main", self.cgroup));
        let cpu = match self.cpu {
            Some(cpu) => message(&[(1, &number(1, 1024)), (6, cpu.to_string().as_bytes())]),
            None => message(&[(1, &number(1, 102))]),
        };
        let linux = message(&[(3, &message(&[(2, &cpu)])), (5, path.as_bytes())]);
        let fields =
            message(&[(1, id.as_bytes()), (2, self.name.as_bytes()), (3, b"main"), (11, &linux)]);
        [fields, number(4, if running { 3 } else { 0 })].concat()
    }
}

/// One connection from the agent.
pub struct Runtime(BufReader<UnixStream>);

impl Runtime {
    pub fn accept(listener: &UnixListener, running: &[Pod]) -> Self {
        let mut runtime = Self(BufReader::new(listener.accept().unwrap().0));
        runtime.call("Configure", &message(&[(2, b"containerd"), (3, b"v2.1.0")])).unwrap();
        for part in running.chunks(PODS_IN_A_PART) {
            let listed =
                part.iter().map(|pod| message(&[(1, &pod.sandbox()), (2, &pod.container(true))]));
            runtime
                .call("Synchronize", &listed.chain([number(3, 1)]).collect::<Vec<_>>().concat())
                .unwrap();
        }
        runtime.call("Synchronize", &[]).unwrap();
        runtime
    }

    /// Fails unless the agent agrees.
    pub fn tell(&mut self, method: &str, pod: &Pod) {
        self.ask(method, pod).unwrap();
    }

    pub fn ask(&mut self, method: &str, pod: &Pod) -> Result<(), String> {
        self.call(method, &message(&[(1, &pod.sandbox()), (2, &pod.container(false))]))
    }

    fn call(&mut self, method: &str, payload: &[u8]) -> Result<(), String> {
        let call =
            message(&[(1, b"nri.pkg.api.v1alpha1.Plugin"), (2, method.as_bytes()), (3, payload)]);
        let [frame, body] = [10, 0].map(|header| (call.len() as u32 + header).to_be_bytes());
        let head = [&PLUGIN.to_be_bytes()[..], &frame, &body, &1_u32.to_be_bytes(), &[REQUEST, 0]];
        self.0.get_mut().write_all(&[head.concat(), call].concat()).unwrap();
        let mut reply = Vec::new();
        while reply
            .first_chunk()
            .is_none_or(|len| reply.len() < 10 + u32::from_be_bytes(*len) as usize)
        {
            let [connection, len] = [(); 2].map(|()| {
                let mut word = [0; 4];
                self.0.read_exact(&mut word).map(|()| u32::from_be_bytes(word)).unwrap()
            });
            let mut frame = vec![0; len as usize];
            self.0.read_exact(&mut frame).unwrap();
            reply.extend(frame.iter().filter(|_| connection == PLUGIN));
        }
        // Field 1 is the status, which is empty or absent on success.
        match reply[10..] {
            [0x0a, 1..=255, ..] => Err(format!("{method}: {}", reply.escape_ascii())),
            _ => Ok(()),
        }
    }
}

/// Lists these pods for as long as this program runs, and has no other news. Returns a kubeconfig.
pub fn api_server(pods: &[Pod]) -> String {
    let item = |Pod { name, .. }: &Pod| {
        let container =
            json!({"name": "main", "resources": {"requests": {"cpu": "100m", "memory": "1Mi"}}});
        json!({"metadata": {"name": name, "namespace": "default", "uid": name}, "spec": {"containers": [container]}})
    };
    let list = json!({"metadata": {"resourceVersion": "1"}, "items": Vec::from_iter(pods.iter().map(item))}).to_string();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = format!("http://{}", listener.local_addr().unwrap());
    std::thread::spawn(move || {
        let mut open = Vec::new();
        for mut client in listener.incoming().flatten() {
            let head: String = BufReader::new(&client)
                .lines()
                .map_while(Result::ok)
                .take_while(|line| !line.is_empty())
                .collect();
            // It passes for the Node, and for a list of no Leases.
            let other = r#"{"metadata":{"name":"node"},"items":[]}"#;
            let body = if head.contains("/pods?") { &list } else { other };
            let _ = match head.contains("watch=true") {
                true => write!(client, "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"),
                false => write!(
                    client,
                    "HTTP/1.1 200 OK\r\nConnection: close\r\nContent-Length: {}\r\n\r\n{body}",
                    body.len()
                ),
            };
            open.push(client);
        }
    });
    // With no authority named, the client would load the system's, as it never does in a pod.
    let cluster = json!({"server": server, "certificate-authority": "/dev/null"});
    let config = json!({
        "current-context": "it", "clusters": [{"name": "it", "cluster": cluster}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}], "users": [{"name": "it", "user": {}}],
    });
    config.to_string()
}
