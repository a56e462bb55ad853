//! The names of users and groups.
//!
//! A static glibc crashes when it loads one of the host's NSS modules, as for LDAP. So a static build
//! reads only the files, and asks the host's `getent` for the rest.

use std::collections::BTreeMap;
use std::process::{Command, Stdio};
use std::sync::Mutex;

use nix::unistd::{Group, User};

fn is_static() -> bool {
    // SAFETY: it only reads what the kernel gave this process: here, where its loader is, if it has one.
    unsafe { libc::getauxval(libc::AT_BASE) == 0 }
}

/// Call before any lookup, and before any thread.
pub fn load_no_modules() {
    if !is_static() {
        return;
    }
    #[cfg(target_env = "gnu")]
    for (database, sources) in
        [(c"passwd", c"files"), (c"group", c"files"), (c"hosts", c"files dns")]
    {
        unsafe extern "C" {
            fn __nss_configure_lookup(
                database: *const libc::c_char,
                sources: *const libc::c_char,
            ) -> libc::c_int;
        }
        // SAFETY: that is its declaration in `nss.h`, and both are C strings that last for ever.
        unsafe { __nss_configure_lookup(database.as_ptr(), sources.as_ptr()) };
    }
}

/// Its number, if it has no name.
pub fn user_name(uid: u32) -> String {
    static KNOWN: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up = || {
        let name = User::from_uid(uid.into()).ok().flatten().map(|user| user.name);
        name.or_else(|| getent("passwd", &uid.to_string(), 0)).unwrap_or_else(|| uid.to_string())
    };
    crate::util::lock(&KNOWN).entry(uid).or_insert_with(look_up).clone()
}

pub fn group_id(name: &str) -> Option<u32> {
    let gid = Group::from_name(name).ok().flatten().map(|group| group.gid.as_raw());
    gid.or_else(|| getent("group", name, 2)?.parse().ok())
}

fn getent(database: &str, key: &str, field: usize) -> Option<String> {
    let mut getent = is_static().then(|| Command::new("/usr/bin/getent"))?;
    let entry = getent.args(["--", database, key]).stderr(Stdio::null()).output().ok()?.stdout;
    let field = str::from_utf8(&entry).ok()?.split(':').nth(field)?;
    (!field.is_empty()).then(|| field.to_owned())
}
