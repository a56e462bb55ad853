//! `holdover usage`.

use std::collections::BTreeSet;

use holdover_api::Client;
use holdover_api::render::{Column, Line};
use holdover_api::v1::{ResourceSeconds, Usage, UsageRequest};

use super::stdout::{json, screen, write_out};
use super::{Output, Result, UsageArgs};
use crate::linux::accounts::user_name;
use crate::util::text::printable;
use crate::util::units::brief_ms;

pub async fn run(client: &Client, args: UsageArgs, output: Output) -> Result {
    let request = UsageRequest { weeks: args.weeks.map(Into::into), uid: args.user };
    let answer = client.call(async |api| api.usage(request).await).await?;
    match output {
        _ if args.csv => write_out(csv(&answer.rows)?),
        Output::Json => write_out(json(&answer)? + "\n"),
        Output::Text if answer.rows.is_empty() => write_out("No job has run.\n"),
        Output::Text => write_out(screen().text(&table(&answer.rows))),
    }
}

/// Each class that any row has, and then the CPUs.
struct Resources<'a>(BTreeSet<&'a str>);

impl<'a> Resources<'a> {
    fn of(rows: &'a [Usage]) -> Self {
        Self(
            rows.iter()
                .flat_map(|row| &row.held)
                .flat_map(|held| held.devices.keys())
                .map(String::as_str)
                .collect(),
        )
    }

    fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().copied().chain(["cpu"])
    }

    /// What was held of each, and then what was held over.
    fn hours(&self, row: &Usage) -> Vec<f64> {
        let each = |had: &Option<ResourceSeconds>| {
            let ResourceSeconds { cpus, devices } = had.clone().unwrap_or_default();
            Vec::from_iter(
                self.0
                    .iter()
                    .map(|class| devices.get(*class).copied().unwrap_or(0.0))
                    .chain([cpus]),
            )
        };
        [&row.held, &row.held_over]
            .into_iter()
            .flat_map(each)
            .map(|seconds| seconds / 3600.0)
            .collect()
    }
}

fn waits(row: &Usage) -> [f64; 2] {
    [row.wait_seconds / row.jobs.max(1) as f64, row.longest_wait_seconds]
}

fn table(rows: &[Usage]) -> Vec<Line> {
    let resources = Resources::of(rows);
    let titles =
        |suffix| resources.names().map(move |name| format!("{}{suffix}", name.to_uppercase()));
    let hours = Vec::from_iter(titles("-H").chain(titles("-LOST")));
    let titles = ["WEEK", "USER", "JOBS"]
        .into_iter()
        .chain(hours.iter().map(String::as_str))
        .chain(["WAIT", "LONGEST"]);
    let column = |(title, place): (_, u8)| Column {
        title,
        min_width: None,
        drop_order: place.saturating_sub(3),
    };
    let cells = |row: &Usage| {
        let hours = resources.hours(row).into_iter().map(|hours| format!("{hours:.2}"));
        let waits = waits(row).map(|seconds| brief_ms((seconds * 1e3) as u64));
        let cells = [row.week.clone(), user_name(row.uid), row.jobs.to_string()];
        cells.into_iter().chain(hours).chain(waits).map(Line::plain).collect()
    };
    screen().table(
        &Vec::from_iter(titles.zip(0..=u8::MAX).map(column)),
        &Vec::from_iter(rows.iter().map(cells)),
    )
}

fn csv(rows: &[Usage]) -> Result<Vec<u8>> {
    let (resources, mut out) = (Resources::of(rows), csv::Writer::from_writer(Vec::new()));
    let titles = |suffix| resources.names().map(move |name| cell(&format!("{name}_{suffix}")));
    let first = ["week", "uid", "user", "jobs"].map(String::from).into_iter();
    let last = ["mean_wait_seconds", "longest_wait_seconds"].map(String::from);
    out.write_record(first.chain(titles("hours")).chain(titles("hours_lost")).chain(last))?;
    for row in rows {
        let numbers =
            resources.hours(row).into_iter().chain(waits(row)).map(|number| format!("{number:.6}"));
        let first = [
            row.week.clone(),
            row.uid.to_string(),
            cell(&user_name(row.uid)),
            row.jobs.to_string(),
        ];
        out.write_record(first.into_iter().chain(numbers))?;
    }
    Ok(out.into_inner()?)
}

/// A spreadsheet would take some text for a formula.
fn cell(text: &str) -> String {
    let quote = if text.starts_with(['=', '+', '-', '@']) { "'" } else { "" };
    format!("{quote}{}", printable(text))
}
