//! Folds the history's samples into spans of time.

use std::collections::BTreeMap;
use std::sync::Arc;

use holdover_api::v1::{self, TimelineResponse};
use resource_manager::{HoldId, UserId};

use crate::explain::Viewer;
use crate::state::history::{Lanes, Line, Sample, State};

/// The most in one answer. The oldest are left out.
const MAX_SPANS: usize = 50_000;

struct Span {
    sample: Arc<Sample>,
    start_us: u64,
    /// Absent while it goes on.
    end_us: Option<u64>,
    /// The place of the same hold's span before it.
    follows: Option<usize>,
}

#[derive(Default)]
pub struct Spans {
    spans: Vec<Span>,
    /// The place there of each unfinished hold's last span.
    last: BTreeMap<HoldId, usize>,
    marks: Vec<v1::Mark>,
    /// The latest time that any line has had.
    clock_us: u64,
}

impl FromIterator<Line> for Spans {
    fn from_iter<I: IntoIterator<Item = Line>>(lines: I) -> Self {
        let mut all = Self::default();
        for line in lines {
            match line {
                Line::Sample(sample) => all.sample(sample),
                Line::Finished(at, id) => {
                    all.clock_us = at;
                    all.last.remove(&id).into_iter().for_each(|last| all.spans[last].end(at));
                }
                Line::Started(at) => all.resume(at, "the agent started"),
                Line::Gap(at) => all.resume(at, "the history has a gap before this"),
                Line::Stopped(at) => all.mark(at, "the agent stopped"),
                Line::Event(_) => {}
            }
        }
        all
    }
}

impl Span {
    /// A clock can be set back.
    fn end(&mut self, at: u64) {
        self.end_us = Some(at.max(self.start_us));
    }
}

impl Spans {
    fn mark(&mut self, time_us: u64, text: &str) {
        self.clock_us = time_us;
        self.marks.push(v1::Mark { time_us, text: text.to_owned() });
    }

    /// A hold that is not sampled again has ended meanwhile, as in a reboot.
    fn resume(&mut self, time_us: u64, text: &str) {
        for last in self.last.values() {
            let span = &mut self.spans[*last];
            span.end(span.end_us.unwrap_or(self.clock_us));
        }
        self.mark(time_us, text);
    }

    fn sample(&mut self, sample: Arc<Sample>) {
        let mut start_us = sample.since_us;
        self.clock_us = self.clock_us.max(start_us);
        if let Some(before) = self.last.get(&sample.id).map(|last| &mut self.spans[*last]) {
            if before.sample.is_like(&sample) {
                before.end_us = None;
                if !sample.detail.is_empty() {
                    before.sample = sample;
                }
                return;
            }
            start_us = start_us.max(before.start_us);
            before.end(start_us);
        }
        let follows = self.last.insert(sample.id, self.spans.len());
        // Only now is it known which CPUs and members it was waiting for.
        let mut earlier =
            follows.filter(|_| matches!(sample.state, State::Reserved | State::Running));
        while let Some(wait) =
            earlier.map(|at| &mut self.spans[at]).filter(|span| span.sample.state == State::Waiting)
        {
            Arc::make_mut(&mut wait.sample).lanes = sample.lanes.clone();
            earlier = wait.follows;
        }
        self.spans.push(Span { sample, start_us, end_us: None, follows });
    }

    /// Those that reach past `from_us`, with only the paths that `user` may know.
    pub fn shown_to(mut self, user: UserId, from_us: Option<u64>, now_us: u64) -> TimelineResponse {
        let reaches = |time: u64| from_us.is_none_or(|from| time >= from);
        self.spans.retain(|span| span.end_us.is_none_or(reaches));
        self.marks.retain(|mark| reaches(mark.time_us));
        let mut spans: Vec<_> =
            self.spans.iter().flat_map(|span| span.shown_to(user, now_us)).collect();
        spans.sort_by_key(|span| span.end_us);
        spans.drain(..spans.len().saturating_sub(MAX_SPANS));
        spans.sort_by_key(|span| span.start_us);
        let marks = self.marks.iter().map(|mark| mark.time_us);
        let starts = spans.iter().map(|span| span.start_us).chain(marks);
        let from_us = from_us.or(starts.min()).unwrap_or(now_us);
        TimelineResponse { from_us, now_us, spans, marks: self.marks, ..Default::default() }
    }
}

impl Span {
    /// One for the hold's state, and one for the devices that are being reset meanwhile.
    fn shown_to(&self, user: UserId, now_us: u64) -> impl Iterator<Item = v1::Span> {
        let (sample, viewer) = (&*self.sample, Viewer::of(user).reading(self.sample.user));
        let span = |state: v1::State, lanes: Lanes| v1::Span {
            id: sample.id.to_string(),
            name: sample.name.clone(),
            uid: sample.user.0,
            state: state.into(),
            start_us: self.start_us,
            end_us: self.end_us.unwrap_or(now_us.max(self.start_us)),
            open: self.end_us.is_none(),
            cpus: lanes.cpus,
            devices: lanes.devices.iter().map(|path| viewer.device(None, path)).collect(),
            volumes: lanes.volumes.iter().map(|path| viewer.volume(None, path)).collect(),
            others: lanes.others,
            detail: sample.detail.shown_to(user, sample.user).to_owned(),
        };
        let mut rest = sample.lanes.clone();
        if sample.state != State::Waiting {
            rest.devices.retain(|device| !sample.resetting.contains(device));
        }
        let resetting = Lanes { devices: sample.resetting.clone(), ..Lanes::default() };
        let both = [(sample.state.into(), rest), (v1::State::Resetting, resetting)];
        let shown = both.map(|(state, on)| (on != Lanes::default()).then(|| span(state, on)));
        shown.into_iter().flatten()
    }
}

impl From<State> for v1::State {
    fn from(state: State) -> Self {
        match state {
            State::Waiting => Self::Waiting,
            State::Reserved => Self::Reserved,
            State::Running => Self::Running,
            State::Draining => Self::Draining,
            State::Stuck => Self::Stuck,
            State::Abandoned => Self::Abandoned,
        }
    }
}
