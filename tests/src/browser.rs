//! A headless Chromium, driven through WebDriver.
//!
//! `fantoccini` is async, has no call for Chromium's logs, and would not start or kill the driver.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{Ipv4Addr, TcpStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::Duration;

use nix::sys::signal::killpg;
use nix::unistd::{Pid, geteuid};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{Signal, until};

/// With these, the browser makes no network requests of its own.
const FLAGS: &str = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
    --disable-background-networking --disable-component-update --disable-dev-shm-usage \
    --window-size=1280,1000";

/// The driver and its browser are killed when it is dropped.
pub struct Browser {
    driver: Child,
    port: u16,
    /// The path under which this browser's commands go.
    base: String,
    dir: TempDir,
}

impl Browser {
    pub fn start() -> Self {
        // The browser keeps a socket in there, so the path must be short.
        let dir = TempDir::with_prefix_in("holdover-browser-", "/tmp").unwrap();
        let log = File::create(dir.path().join("log")).unwrap();
        let driver = Command::new("chromedriver")
            .arg("--port=0")
            .envs(["HOME", "TMPDIR"].map(|name| (name, dir.path())))
            .stdin(Stdio::null())
            .stdout(log.try_clone().unwrap())
            .stderr(log)
            .process_group(0)
            .spawn()
            .unwrap_or_else(|error| panic!("CANNOT RUN: this needs chromedriver: {error}"));
        let mut browser = Self { driver, port: 0, base: "/session".to_owned(), dir };
        browser.port = until("chromedriver names its port", || {
            let log = browser.log();
            log.split_once("successfully on port ")?.1.split_once('.')?.0.parse().ok()
        });

        let mut args: Vec<_> = FLAGS.split_whitespace().collect();
        if geteuid().is_root() {
            // Chromium refuses to start as root with its sandbox.
            args.push("--no-sandbox");
        }
        let capabilities = json!({
            "goog:chromeOptions": { "args": args },
            "goog:loggingPrefs": { "browser": "ALL", "performance": "ALL" },
        });
        let opened = browser.post("", json!({ "capabilities": { "alwaysMatch": capabilities } }));
        browser.base = format!("/session/{}", opened["sessionId"].as_str().unwrap());
        browser
    }

    /// Returns once the page has loaded.
    #[track_caller]
    pub fn open(&self, url: &str) {
        self.requests();
        self.post("/url", json!({ "url": url }));
    }

    /// The value of a JavaScript expression in the page.
    #[track_caller]
    pub fn eval(&self, expression: &str) -> Value {
        self.post(
            "/execute/sync",
            json!({ "script": format!("return ({expression})"), "args": [] }),
        )
    }

    /// The text that a user can see in the first match of a CSS selector.
    #[track_caller]
    pub fn text(&self, selector: &str) -> String {
        let text = self.call("GET", &format!("{}/text", self.element(selector)), "");
        text.as_str().unwrap().to_owned()
    }

    #[track_caller]
    pub fn click(&self, selector: &str) {
        self.post(&format!("{}/click", self.element(selector)), json!({}));
    }

    /// Types into an element. WebDriver has characters from U+E000 on for keys such as the arrows.
    #[track_caller]
    pub fn type_in(&self, selector: &str, keys: &str) {
        self.post(&format!("{}/value", self.element(selector)), json!({ "text": keys }));
    }

    /// Moves the mouse to a point of the viewport.
    #[track_caller]
    pub fn hover(&self, to: (f64, f64)) {
        self.mouse(&[move_to(to)]);
    }

    #[track_caller]
    pub fn drag(&self, from: (f64, f64), to: (f64, f64)) {
        let [down, up] =
            ["pointerDown", "pointerUp"].map(|kind| json!({ "type": kind, "button": 0 }));
        self.mouse(&[move_to(from), down, move_to(to), up]);
    }

    /// What reached the console since the last call, with script errors and refused loads.
    #[track_caller]
    pub fn console(&self) -> Vec<String> {
        self.take_log("browser")
    }

    /// The URLs that were requested since the last call, or since [`Self::open`].
    #[track_caller]
    pub fn requests(&self) -> Vec<String> {
        let mut urls = Vec::new();
        for entry in self.take_log("performance") {
            let event = &serde_json::from_str::<Value>(&entry).unwrap()["message"];
            if event["method"] == "Network.requestWillBeSent" {
                urls.push(event["params"]["request"]["url"].as_str().unwrap().to_owned());
            }
        }
        urls
    }

    #[track_caller]
    fn take_log(&self, kind: &str) -> Vec<String> {
        let entries = self.post("/se/log", json!({ "type": kind }));
        let message = |entry: &Value| entry["message"].as_str().unwrap().to_owned();
        entries.as_array().unwrap().iter().map(message).collect()
    }

    #[track_caller]
    fn mouse(&self, actions: &[Value]) {
        let mouse = json!({ "type": "pointer", "id": "mouse", "actions": actions });
        self.post("/actions", json!({ "actions": [mouse] }));
    }

    /// The path of the first match of a CSS selector.
    #[track_caller]
    fn element(&self, selector: &str) -> String {
        let found = self.post("/element", json!({ "using": "css selector", "value": selector }));
        format!("/element/{}", found["element-6066-11e4-a52e-4f735466cecf"].as_str().unwrap())
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.call("POST", path, &body.to_string())
    }

    #[track_caller]
    fn call(&self, method: &str, path: &str, body: &str) -> Value {
        let mut stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.port)).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
        let request = format!(
            "{method} {}{path} HTTP/1.1\r\nHost: 127.0.0.1:{}\r\nContent-Length: {}\r\n\r\n{body}",
            self.base,
            self.port,
            body.len()
        );
        stream.write_all(request.as_bytes()).unwrap();

        // The driver keeps the connection open, so only the length says where the answer ends.
        let mut reader = BufReader::new(stream);
        let lines = reader.by_ref().lines().map(|line| line.unwrap().to_lowercase());
        let head: Vec<_> = lines.take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length:"));
        let length = length.expect("chromedriver gave no answer").trim().parse().unwrap();
        let mut answer: Value = serde_json::from_reader(reader.take(length)).unwrap();
        assert!(head[0].contains(" 200 "), "{path} {body}: {}", answer["value"]["message"]);
        answer["value"].take()
    }

    fn log(&self) -> String {
        fs::read_to_string(self.dir.path().join("log")).unwrap_or_default()
    }
}

fn move_to((x, y): (f64, f64)) -> Value {
    json!({ "type": "pointerMove", "x": x as i64, "y": y as i64 })
}

impl Drop for Browser {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- chromedriver's log\n{}", self.log());
        }
        // The browser is in the driver's group, whose id is ours until the driver is reaped.
        let _ = killpg(Pid::from_raw(self.driver.id().cast_signed()), Signal::SIGKILL);
        let _ = self.driver.wait();
    }
}
