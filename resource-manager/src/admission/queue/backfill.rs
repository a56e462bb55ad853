//! When waiters can start, going by the limits on run times, and which short job can run until then.

use super::{Attempt, Pass, Reservation};
use crate::{Grant, Hold, HolderState, Moment, Obstacle, Request};

/// The start of only this many waiters is worked out. Nothing is lent of what later ones have earmarked.
const MAX_ESTIMATED: usize = 32;

impl Reservation {
    fn is_earmark(&self) -> bool {
        self.state == HolderState::Ahead
    }

    fn outlasts(&self, moment: Moment) -> bool {
        self.until.is_none_or(|until| until > moment)
    }
}

impl Pass<'_> {
    /// Tries a request again with the earmarks of the waiters that cannot start before it has ended.
    pub(super) fn try_backfill(&mut self, request: &Request, failed: &Attempt) -> Option<Attempt> {
        let end = request.latest_end(self.now)?;
        let is_ahead = |why: &_| matches!(why, Obstacle::Hold { state: HolderState::Ahead, .. });
        if !failed.obstacles.iter().any(is_ahead) {
            return None;
        }
        self.fit(request, self.reservations.iter().filter(|taken| !taken.is_earmark()))?;
        self.estimate_earmarks();
        let stays = |taken: &&Reservation| {
            !taken.is_earmark() || taken.until.is_none_or(|start| start < end)
        };
        let wants = self.fit(request, self.reservations.iter().filter(stays))?;
        Some(Attempt { wants, ..Attempt::default() })
    }

    /// Gives each earmark the soonest start of its waiter, were every job to run to its limit.
    fn estimate_earmarks(&mut self) {
        let earmarks =
            (0..self.reservations.len()).filter(|at| self.reservations[*at].is_earmark());
        for at in Vec::from_iter(earmarks.take(MAX_ESTIMATED).skip(self.estimated)) {
            let job = self.holds.get(&self.reservations[at].by).filter(|hold| !hold.is_pod());
            let start = job.and_then(|job| self.first_fit(&job.request, &self.reservations[..at]));
            self.reservations[at].until = start.map(|(start, _)| start);
            self.estimated += 1;
        }
    }

    /// When the next waiter starts, if it and all before it run to their limits. It keeps its resources from
    /// later waiters until its own end.
    pub fn plan(&mut self, hold: &Hold) -> Option<Moment> {
        let request = &hold.request;
        let can_start = !hold.is_pod() && self.scans.latest.unmet.is_empty();
        let found = can_start.then(|| self.first_fit(request, &self.reservations)).flatten();
        let start = found.as_ref().map(|(start, _)| *start);
        let grant = match found {
            Some((_, grant)) => grant,
            None => {
                let attempt = Some(self.try_resources(request)).filter(|it| !it.indefinite)?;
                Grant { volumes: request.volumes.clone(), ..attempt.wants }
            }
        };
        let until = start.and_then(|start| request.latest_end(start));
        self.add(Reservation { until, ..Reservation::of(hold, HolderState::Live, grant) });
        start
    }

    /// The first moment at which enough of `reservations` have ended, and what the request gets then.
    fn first_fit(
        &self,
        request: &Request,
        reservations: &[Reservation],
    ) -> Option<(Moment, Grant)> {
        let ends = reservations.iter().filter_map(|taken| taken.until);
        let mut moments = Vec::from_iter(ends.filter(|end| *end > self.now).chain([self.now]));
        moments.sort_unstable();
        let fit_at = |at| self.fit(request, reservations.iter().filter(|taken| taken.outlasts(at)));
        let first = *moments.get(moments.partition_point(|at| fit_at(*at).is_none()))?;
        Some((first, fit_at(first)?))
    }

    /// What a request would be granted if only these reservations were there.
    fn fit<'r>(
        &self,
        request: &Request,
        reservations: impl Iterator<Item = &'r Reservation>,
    ) -> Option<Grant> {
        let mut pass = Self::idle(self.node, self.scans, self.holds, self.now);
        pass.sharer = self.sharer;
        reservations.for_each(|taken| pass.add(taken.clone()));
        let mut attempt = pass.try_resources(request);
        pass.try_caps(request, &mut attempt, false);
        attempt.obstacles.is_empty().then_some(attempt.wants)
    }
}
