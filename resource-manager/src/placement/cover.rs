//! The fewest sockets, or NUMA nodes, that have room for a count of CPUs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use super::fill::Group;

const MAX_SEEDS: usize = 16;

/// Sets of groups with room for `need`, all of the least size, and the closest first.
///
/// Groups outside `near` come in only for what those inside lack. Each of the roomiest groups seeds
/// one set, so there are few, and the closest of all may be missed. The roomiest set never is.
pub(super) fn fewest<'g>(
    groups: &'g [Group<'g>],
    near: &BTreeSet<u32>,
    need: usize,
    distance: impl Fn(u32, u32) -> u32,
) -> Vec<Vec<&'g Group<'g>>> {
    let (close, far) = groups.iter().partition::<Vec<_>, _>(|group| near.contains(&group.key));
    let room = |groups: &[&Group<'_>]| groups.iter().map(|group| group.room).sum::<usize>();
    let (base, mut rest) = if room(&close) >= need { (Vec::new(), close) } else { (close, far) };
    let need = need - room(&base);
    rest.sort_by_key(|group| Reverse(group.room));
    let Some(size) = (1..=rest.len()).find(|size| room(&rest[..*size]) >= need) else {
        return Vec::new();
    };

    let around = |seed: usize| {
        let mut order: Vec<_> = (0..rest.len()).collect();
        order.sort_by_cached_key(|at| (*at != seed, distance(rest[seed].key, rest[*at].key)));
        let (mut chosen, mut left, mut has) = (vec![false; rest.len()], size, 0);
        for next in order {
            // It is taken only if the roomiest of the others can still make up the rest.
            let others = (0..rest.len()).filter(|at| !chosen[*at] && *at != next);
            let Some(after) = left.checked_sub(1) else { break };
            let others: usize = others.take(after).map(|at| rest[at].room).sum();
            if has + rest[next].room + others >= need {
                (chosen[next], left, has) = (true, after, has + rest[next].room);
            }
        }
        (0..rest.len()).filter(|at| chosen[*at]).collect::<Vec<_>>()
    };
    let seeds = if size == 1 { rest.len() } else { rest.len().min(MAX_SEEDS) };
    let sets: BTreeSet<_> = (0..seeds).map(around).chain([(0..size).collect()]).collect();
    let with_base =
        |set: &Vec<usize>| base.iter().copied().chain(set.iter().map(|at| rest[*at])).collect();
    let mut covers: Vec<Vec<_>> = sets.iter().map(with_base).collect();
    covers.sort_by_cached_key(|cover| {
        let pairs = cover.iter().flat_map(|a| cover.iter().map(|b| (a.key, b.key)));
        let keys: Vec<_> = cover.iter().map(|group| group.key).collect();
        (pairs.map(|(a, b)| u64::from(distance(a, b))).sum::<u64>(), room(cover), keys)
    });
    covers
}
