//! The names of users and groups, from the host's `getent`.
//!
//! A static glibc crashes when it loads an NSS module, as for LDAP, so the lookup runs in another
//! process. The container image has neither `getent` nor `/etc/passwd`, and uses numbers.

use std::collections::BTreeMap;
use std::process::Command;
use std::sync::Mutex;

/// Keeps a static glibc to its built-in sources, for DNS and for the lookups that dependencies
/// make. Call before any lookup, and before any thread is started.
pub fn disable_nss_modules() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the declaration is the one in `nss.h`, and the strings are static. `getauxval` only
    // reads the loader's address, which is 0 in a static binary.
    unsafe {
        unsafe extern "C" {
            fn __nss_configure_lookup(db: *const libc::c_char, sources: *const libc::c_char)
            -> i32;
        }
        if libc::getauxval(libc::AT_BASE) == 0 {
            __nss_configure_lookup(c"hosts".as_ptr(), c"files dns".as_ptr());
            __nss_configure_lookup(c"passwd".as_ptr(), c"files".as_ptr());
        }
    }
}

/// The user's name, or the uid if it has none.
pub fn user_name(uid: u32) -> String {
    static CACHE: Mutex<BTreeMap<u32, String>> = Mutex::new(BTreeMap::new());
    let look_up = || getent("passwd", &uid.to_string(), 0).unwrap_or_else(|| uid.to_string());
    crate::util::lock(&CACHE).entry(uid).or_insert_with(look_up).clone()
}

/// The uid for a name or a number.
pub fn user_id(name: &str) -> Option<u32> {
    name.parse().ok().or_else(|| getent("passwd", name, 2)?.parse().ok())
}

pub fn group_id(name: &str) -> Option<u32> {
    getent("group", name, 2)?.parse().ok()
}

fn getent(database: &str, key: &str, field: usize) -> Option<String> {
    let entry = Command::new("/usr/bin/getent").args(["--", database, key]).output().ok()?.stdout;
    let field = String::from_utf8_lossy(&entry).split(':').nth(field)?.to_owned();
    (!field.is_empty()).then_some(field)
}
