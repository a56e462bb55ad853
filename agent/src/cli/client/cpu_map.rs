//! The CPUs by NUMA node and core, with a letter for each holder.

use std::collections::BTreeMap;

use holdover_api::v1::{Cpus, Hold, Stage};
use resource_manager::{Cpu, CpuSet};

use super::render;
use super::screen::{Line, Screen, Style};

/// The letter of each hold that has CPUs, by its id. Past Z they share one.
pub struct Keys<'a>(BTreeMap<&'a str, char>);

impl<'a> Keys<'a> {
    pub fn of(holds: &'a [Hold]) -> Self {
        let holders =
            holds.iter().filter(|hold| !hold.cpus.is_empty()).map(|hold| hold.id.as_str());
        Self(holders.zip(('A'..='Z').chain(std::iter::repeat('#'))).collect())
    }

    /// In lower case while it drains, so that this shows without colour.
    pub fn of_hold(&self, hold: &Hold) -> Line {
        let key = match (self.0.get(hold.id.as_str()), hold.stage()) {
            (None, _) => return Line::default(),
            (Some(key), Stage::Unspecified) => *key,
            (Some('#'), _) => '~',
            (Some(key), _) => key.to_ascii_lowercase(),
        };
        Line::of(render::style(hold), key)
    }
}

/// `lead` sets a title in the margin.
pub fn lines(
    screen: &Screen,
    cpus: &Cpus,
    holds: &[Hold],
    keys: &Keys,
    lead: impl Fn(&str) -> Line,
) -> Vec<Line> {
    let set = |list: &str| list.parse::<CpuSet>().unwrap_or_default();
    let pool = &set(&cpus.pool) | &set(&cpus.isolated_pool);
    let mut holders = BTreeMap::<Cpu, &Hold>::new();
    holds.iter().for_each(|hold| holders.extend(set(&hold.cpus).iter().map(|cpu| (cpu, hold))));
    let glyph = |cpu| match holders.get(&cpu) {
        Some(hold) => keys.of_hold(hold),
        None if pool.contains(cpu) => Line::plain('.'),
        None => Line::of(Style::Dim, '-'),
    };
    let digits = set(&cpus.online).iter().last().unwrap_or(0).to_string().len();
    let mut nodes = BTreeMap::<u32, Vec<Line>>::new();
    for core in &cpus.cores {
        let threads = set(&core.cpus);
        let first =
            Line::of(Style::Dim, format_args!("{:digits$}[", threads.iter().next().unwrap_or(0)));
        let cell = threads.iter().map(glyph).fold(first, Line::join).then(Style::Dim, ']');
        nodes.entry(core.numa).or_default().push(cell);
    }
    let mut lines: Vec<_> = nodes
        .into_iter()
        .flat_map(|(node, cells)| screen.flow(lead(&format!("NUMA {node}")), cells))
        .collect();
    let legend = ["first CPU[threads]:", "A held,", "a draining,", ". free,", "- not in the pool"];
    if !lines.is_empty() {
        lines.extend(screen.flow(lead(""), legend.map(|text| Line::of(Style::Dim, text))));
    }
    let offline = &pool - &set(&cpus.online);
    if !offline.is_empty() {
        lines.extend(screen.wrap(lead("Offline"), Style::Bad, &offline.to_string()));
    }
    lines
}
