//! The manual says nothing that the source does not bear out.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use holdover_tests::{metrics_in, run};

fn top() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

fn read(path: &str) -> String {
    fs::read_to_string(top().join(path)).unwrap()
}

/// As GitHub names each heading.
fn anchors(page: &str) -> Vec<String> {
    let headings = page.lines().filter_map(|line| line.strip_prefix('#'));
    let kept = |c: &char| c.is_alphanumeric() || " -_".contains(*c);
    let anchor =
        |text: &str| text.chars().filter(kept).collect::<String>().trim().replace(' ', "-");
    headings.map(|heading| anchor(&heading.to_lowercase())).collect()
}

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let mut grep = Command::new("grep");
    grep.args(["-rhoE", "--include=*.rs", "--exclude-dir=target", r"fn \w+\("]);
    let source = run(grep.current_dir(top()));
    let promises = include_str!("../../docs/guarantees.md").split("## Limits").next().unwrap();
    let quoted = promises.split(['`', '=', '\n']);
    let is_name = |word: &&str| word.contains('_') && !word.contains([' ', '/', '|']);
    let named: Vec<_> = quoted.filter(is_name).collect();
    assert!(named.len() > 40);
    for test in named {
        assert!(source.contains(&format!("fn {test}(")), "there is no test {test}");
    }
}

#[test]
fn every_link_leads_somewhere_and_the_readme_lists_every_page() {
    let docs = fs::read_dir(top().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages: Vec<_> = docs.filter(|path| path.extension().unwrap() == "md").collect();
    for page in pages.iter().chain([&top().join("README.md")]) {
        for link in fs::read_to_string(page).unwrap().split("](").skip(1) {
            let link = link.split(')').next().unwrap();
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            let has_anchor =
                || anchors(&fs::read_to_string(&target).unwrap()).contains(&anchor.to_owned());
            let leads =
                link.contains("://") || (target.exists() && (anchor.is_empty() || has_anchor()));
            assert!(leads, "{} links to {link}", page.display());
        }
    }
    let table = read("README.md").split("## Manual").nth(1).unwrap().to_owned();
    for name in pages.iter().map(|page| page.file_name().unwrap().display()) {
        assert!(table.contains(&format!("(docs/{name})")), "the README lacks {name}");
    }
}

/// The tests on an agent, and on a cluster, hold that page to what is served.
#[test]
fn alerts_and_the_dashboard_use_real_metrics_and_each_alert_is_in_the_runbook() {
    let (known, alerts) = (metrics_in(&read("docs/metrics.md")), read("deploy/chart/alerts.yaml"));
    let dashboard = read("deploy/chart/dashboard.json");
    serde_json::from_str::<serde_json::Value>(&dashboard).unwrap();
    for used in [metrics_in(&alerts), metrics_in(&dashboard)] {
        assert!(used.len() > 5 && used.is_subset(&known), "{:?}", used.difference(&known));
    }
    let after = |text: &str, start| {
        BTreeSet::from_iter(
            text.lines().filter_map(|line| line.trim().strip_prefix(start).map(str::to_owned)),
        )
    };
    assert_eq!(after(&alerts, "- alert: "), after(&read("docs/troubleshooting.md"), "### "));
}

#[test]
fn the_example_unit_in_the_manual_is_the_one_that_is_tested() {
    let unit = read("deploy/systemd/example.service");
    let lines =
        unit.lines().filter(|line| !line.starts_with('#') && !line.starts_with("Description="));
    assert!(read("docs/bare-metal.md").contains(&lines.collect::<Vec<_>>().join("\n")));
}
