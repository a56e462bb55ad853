//! The page that `timeline` prints, in a real browser.

use std::fs;
use std::time::Instant;

use holdover_tests::{Browser, LoopDevice, Node, Signal, until, until_true};
use serde::Deserialize;
use serde_json::Value;

/// Markup that would end the page's data, add an element and fail loudly, were it not kept as text.
const MARKUP: &str = "</script><img/src=x/onerror=fail()>";

const TAB: &str = "\u{e004}";
const ENTER: &str = "\u{e007}";
const RIGHT: &str = "\u{e014}";
const BACKSPACE: &str = "\u{e003}";

#[derive(Debug, Deserialize)]
struct Lane {
    name: String,
    bars: Vec<Bar>,
}

/// Where a span is on the screen.
#[derive(Clone, Debug, Deserialize)]
struct Bar {
    state: String,
    classes: Vec<String>,
    left: f64,
    right: f64,
    top: f64,
    bottom: f64,
}

impl Lane {
    /// The leftmost bar in this state. Bars are in the order of their starts.
    #[track_caller]
    fn first(&self, state: &str) -> &Bar {
        self.bars.iter().find(|bar| bar.state == state).expect(state)
    }

    /// The rightmost. The first job, too, waits for a reset, since no device is clean at boot.
    #[track_caller]
    fn last(&self, state: &str) -> &Bar {
        self.bars.iter().rfind(|bar| bar.state == state).expect(state)
    }
}

impl Bar {
    fn middle(&self) -> (f64, f64) {
        ((self.left + self.right) / 2.0, (self.top + self.bottom) / 2.0)
    }

    fn width(&self) -> f64 {
        self.right - self.left
    }

    fn is(&self, class: &str) -> bool {
        self.classes.iter().any(|name| name == class)
    }
}

/// The lanes that can be seen, once the page has drawn what it was last asked to.
fn lanes(browser: &Browser) -> Vec<Lane> {
    let script = "new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))
        .then(() => [...document.querySelectorAll('.lane')].filter(lane => lane.checkVisibility()).map(lane => ({
            name: lane.querySelector('h2').title,
            bars: [...lane.querySelectorAll('.bar')].map(bar => ({
                state: bar.dataset.state, classes: [...bar.classList], ...bar.getBoundingClientRect().toJSON(),
            })),
        })))";
    serde_json::from_value(browser.eval(script)).unwrap()
}

fn names(lanes: &[Lane]) -> Vec<&str> {
    lanes.iter().map(|lane| lane.name.as_str()).collect()
}

#[track_caller]
fn assert_details(browser: &Browser, texts: &[&str]) {
    let details = browser.text("#details");
    for text in texts {
        assert!(details.contains(text), "no {text:?} in {details:?}");
    }
}

/// Opens the node's timeline from a file, and gives its URL.
fn open_timeline(browser: &Browser, node: &Node) -> String {
    fs::write(node.path("timeline.html"), node.holdover("timeline").ok()).unwrap();
    let url = format!("file://{}", node.path("timeline.html"));
    browser.open(&url);
    url
}

#[track_caller]
fn assert_self_contained(browser: &Browser, url: &str) {
    assert_eq!(browser.console(), [""; 0]);
    assert_eq!(browser.requests(), [url]);
}

/// Waits until the present state is a quarter of the time so far. However slow the machine was in
/// between, its bar is then wide enough to aim at.
fn let_bar_grow(began: Instant) {
    let enough = began.elapsed() * 4 / 3;
    until_true("the state has lasted", || began.elapsed() >= enough);
}

#[test]
fn the_page_shows_who_held_what_and_who_waited() {
    let browser = Browser::start();
    let disk = LoopDevice::attach();
    let reset = "['sh', '-c', 'while [ -e {dir}/slow ]; do sleep 0.01; done']";
    let mut node =
        Node::with_config(format!("[devices.disk]\npaths = ['{disk}']\nreset.command = {reset}"));
    let (data, aside) = (node.directory("data"), node.directory("aside"));
    let all = format!("--cpus 1 --device {disk} --volume {data}");

    let began = Instant::now();
    let train = node.running("train", &format!("{all} --grace 10m"), "stubborn");
    let _odd = node.running("odd", &format!("--name {MARKUP} --volume {aside}"), "");
    let_bar_grow(began);
    node.holdover("delete train --force").ok();
    train.await_signal(Signal::SIGTERM);
    node.stop_agent(Signal::SIGKILL);
    node.start_agent();
    let next = node.submit("next", &all, "");
    next.assert_waits("is draining");
    let_bar_grow(began);
    fs::write(node.path("slow"), "").unwrap();
    train.finish();
    node.await_phase("train", "resetting");
    let_bar_grow(began);
    fs::remove_file(node.path("slow")).unwrap();
    next.started();
    node.await_phase("next", "running");
    let_bar_grow(began);

    let url = open_timeline(&browser, &node);
    let whole = until("every lane is drawn", || {
        Some(lanes(&browser)).filter(|all| all.iter().all(|lane| !lane.bars.is_empty()))
    });
    let (cpu, device) = (format!("CPU {}", node.cpu), disk.to_string());
    assert_eq!(names(&whole), [&cpu, &device, &aside, &data, "shared CPUs"]);
    assert!(browser.text("#axis").contains("the agent"));

    // One job hands over to the next, which waits in a row beneath.
    for lane in [&whole[0], &whole[1], &whole[3]] {
        let [ran, draining] = ["running", "draining"].map(|state| lane.first(state));
        let [waiting, successor] = ["waiting", "running"].map(|state| lane.last(state));
        assert!(ran.right <= draining.left + 1.0, "{lane:?}");
        assert!(draining.right <= successor.left + 1.0 && successor.is("open"), "{lane:?}");
        assert!(draining.left < waiting.left && waiting.left < draining.right, "{lane:?}");
        assert!(
            waiting.right <= successor.left + 1.0 && waiting.top >= draining.bottom,
            "{lane:?}"
        );
    }
    let draining = whole[1].first("draining");
    let [resetting, waiting] = ["resetting", "waiting"].map(|state| whole[1].last(state));
    assert!(draining.right <= resetting.left + 1.0, "{whole:?}");
    assert!(resetting.right <= waiting.right + 1.0, "{whole:?}");
    for other in [&whole[0], &whole[2], &whole[3]] {
        assert!(other.bars.iter().all(|bar| bar.state != "resetting"), "{other:?}");
    }

    // The pointer brings up details, and lights the same job's other spans.
    assert_eq!(browser.text("#details"), "");
    browser.hover(draining.middle());
    assert_eq!(browser.text("#details h2"), "train");
    assert_eq!(browser.text("#details dd"), "draining");
    assert_details(&browser, &[&train.started().id, "root", &cpu, &device, &data]);
    let lit = lanes(&browser);
    assert!(lit[1].last("resetting").is("kin") && lit[3].last("draining").is("kin"), "{lit:?}");
    assert!(!lit[1].last("running").is("kin"), "{lit:?}");
    browser.hover(waiting.middle());
    assert_details(&browser, &[&next.started().id, "train: draining, resetting"]);

    browser.hover(whole[2].last("running").middle());
    assert_eq!(browser.text("#details h2"), MARKUP);
    assert_details(&browser, &["not yet"]);
    assert_eq!(browser.eval("document.images.length"), 0);
    browser.hover((1.0, 1.0));
    assert_eq!(browser.text("#details"), "");

    // So does the keyboard.
    browser.type_in("summary", TAB);
    assert_details(&browser, &[&train.started().id]);
    until_true("the arrow key reaches the next job", || {
        browser.type_in(".track:focus", RIGHT);
        browser.text("#details h2") == "next"
    });

    // Enter zooms to the span in focus, which is the wait, and then it fills most of its lane.
    let width = browser.eval("document.getElementById('axis').clientWidth").as_f64().unwrap();
    let wait = || lanes(&browser)[0].last("waiting").clone();
    let before = whole[0].last("waiting");
    browser.type_in(".track:focus", ENTER);
    let zoomed = wait();
    assert!(before.width() < 0.9 * width && zoomed.width() > 0.9 * width, "{before:?} {zoomed:?}");
    browser.click("#zoom-in");
    assert!((wait().width() - width).abs() < 1.0);
    browser.click("#zoom-out");
    assert!((wait().width() - zoomed.width()).abs() < 1.0);
    let (x, y) = zoomed.middle();
    browser.drag((x, y), (x + 20.0, y));
    assert!((wait().left - zoomed.left - 20.0).abs() < 1.0, "{zoomed:?} {:?}", wait());
    browser.click("#reset");
    assert_eq!((wait().left, wait().right), (before.left, before.right));

    // A filter keeps a job's own lanes, and in them dims whoever it waited for.
    browser.type_in("#filter", "NEXT");
    let filtered = lanes(&browser);
    assert_eq!(names(&filtered), [&cpu, &device, &data]);
    assert!(filtered[0].last("draining").is("dim"), "{filtered:?}");
    assert_eq!(browser.text("#count"), "1 of 3 jobs");
    browser.type_in("#filter", "?");
    assert!(lanes(&browser).is_empty() && browser.text("#empty").starts_with("No job has that"));
    browser.type_in("#filter", &BACKSPACE.repeat(5));
    assert_eq!(names(&lanes(&browser)), names(&whole));

    assert_self_contained(&browser, &url);
}

#[test]
fn the_page_of_an_idle_node_says_so() {
    let browser = Browser::start();
    let node = Node::start();
    let url = open_timeline(&browser, &node);
    assert!(lanes(&browser).is_empty());
    assert_eq!(browser.text("#empty"), "No job held or waited for anything in this time.");
    assert_self_contained(&browser, &url);
}

#[test]
fn jobs_that_are_too_short_to_see_are_drawn_as_running() {
    let (browser, node) = (Browser::start(), Node::start());
    node.holdover("run --cpus 1 -- true").ok();
    // The real job's spans, once a minute for an hour, with lengths that no load changes.
    let page = node.holdover("timeline").ok();
    let (head, rest) = page.split_once(r#"id="data">"#).unwrap();
    let (data, tail) = rest.split_once("</script>").unwrap();
    let mut data: Value = serde_json::from_str(data).unwrap();
    let (from_us, real) = (data["from_us"].as_u64().unwrap(), data["spans"][0].take());
    let life = [("reserved", 0, 20), ("running", 20, 120), ("draining", 120, 125)];
    let spans = (0..60).flat_map(|minute| life.map(|span| (minute, span)));
    data["spans"] = Value::from_iter(spans.map(|(minute, (state, start_ms, end_ms))| {
        let (mut span, at) = (real.clone(), |ms: u64| from_us + (minute * 60_000 + ms) * 1000);
        (span["id"], span["state"]) = (minute.to_string().into(), state.into());
        (span["start_us"], span["end_us"]) = (at(start_ms).into(), at(end_ms).into());
        span
    }));
    data["now_us"] = (from_us + 3_600_000_000).into();
    fs::write(node.path("timeline.html"), format!(r#"{head}id="data">{data}</script>{tail}"#))
        .unwrap();
    browser.open(&format!("file://{}", node.path("timeline.html")));
    let bars = until("the lane is drawn", || {
        lanes(&browser).into_iter().map(|lane| lane.bars).find(|bars| !bars.is_empty())
    });
    assert_eq!(Vec::from_iter(bars.iter().map(|bar| bar.state.as_str())), ["running"; 60]);
}
