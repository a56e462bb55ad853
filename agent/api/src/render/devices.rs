//! Each device, and what it is doing.

use super::screen::{BAD, Column, DIM, DRAINING, Line, PLAIN, Screen, WAITING};
use super::{UserName, hold};
use crate::Named;
use crate::text::label;
use crate::v1::{Hold, Member, StatusResponse, Use};

/// Each member of a class, and then each other device that is held.
pub fn table(screen: &Screen, status: &StatusResponse, user_name: UserName) -> Vec<Line> {
    let with_id = |id: Option<&String>| status.holds.iter().find(|hold| Some(&hold.id) == id);
    let mut rows = Vec::new();
    let mut add = |names: [&str; 3], member: Option<&Member>, holder: Option<&Hold>| {
        let user = holder.map(|hold| hold::user(hold, user_name)).unwrap_or_default();
        let name = holder.map(|hold| label(&hold.name, &hold.id));
        let detail = member.map(|member| member.detail.clone()).filter(|text| !text.is_empty());
        let about = Vec::from_iter(name.into_iter().chain(detail)).join(": ");
        let cells = names.map(Line::plain).into_iter().chain([state(member, holder)]);
        rows.push(cells.chain([user, about].map(Line::plain)).collect());
    };
    for class in &status.classes {
        for (at, (path, id)) in class.devices.iter().zip(&class.ids).enumerate() {
            let member = class.members.get(at);
            let holder =
                with_id(member.map_or(class.holders.get(at), |member| member.hold.as_ref()));
            add([path, &class.name, if id == path { "" } else { id }], member, holder);
        }
    }
    let is_member = |path| status.classes.iter().any(|class| class.devices.contains(path));
    for hold in &status.holds {
        hold.devices
            .iter()
            .filter(|path| !is_member(path))
            .for_each(|path| add([path, "", ""], None, Some(hold)));
    }
    let empty = status.classes.iter().filter(|class| class.devices.is_empty());
    rows.extend(empty.map(|class| ["none", &class.name, "", "", "", ""].map(Line::plain).to_vec()));
    let columns = [
        Column { title: "DEVICE", min_width: Some(16), drop_order: 0 },
        Column { title: "CLASS", min_width: Some(5), drop_order: 2 },
        Column { title: "ID", min_width: None, drop_order: 3 },
        Column { title: "STATE", min_width: None, drop_order: 0 },
        Column { title: "USER", min_width: Some(8), drop_order: 1 },
        Column { title: "HOLDER", min_width: Some(24), drop_order: 0 },
    ];
    screen.table(&columns, &rows)
}

fn state(member: Option<&Member>, holder: Option<&Hold>) -> Line {
    let state = member.map_or(Use::Unspecified, Member::state);
    let style = match (state, holder) {
        (Use::Unspecified | Use::Running | Use::Draining, Some(hold)) => {
            return Line::of(hold::style(hold), hold::state(hold));
        }
        (Use::Unspecified, None) => return Line::plain("not held"),
        (Use::Reserved, _) => WAITING,
        (Use::Open | Use::Resetting, _) => DRAINING,
        (Use::Failed, _) => BAD,
        (Use::Cordoned, _) => DIM,
        _ => PLAIN,
    };
    Line::of(style, state.word())
}
