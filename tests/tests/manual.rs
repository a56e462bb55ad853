//! The manual says nothing that the source does not bear out.

use std::process::Command;

use holdover_tests::run;

#[test]
fn every_test_that_the_guarantees_name_exists() {
    let mut grep = Command::new("grep");
    grep.args(["-rhoE", "--include=*.rs", "--exclude-dir=target", r"fn \w+\(\)"]);
    let source = run(grep.current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/..")));
    let promises = include_str!("../../docs/guarantees.md").split("## Limits").next().unwrap();
    let named: Vec<_> =
        promises.split('`').skip(1).step_by(2).filter(|it| it.contains('_')).collect();
    assert!(named.len() > 40);
    for test in named {
        assert!(source.contains(&format!("fn {test}()")), "there is no test {test}");
    }
}
