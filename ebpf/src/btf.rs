//! Field offsets and attach points from the kernel's BTF. Rust probes have no CO-RE.
//!
//! `aya-obj` keeps a struct's members private, and `btf-rs` is LGPL, which `deny.toml` does not allow.
//! The format is in the kernel's `Documentation/bpf/btf.rst`.

const MAGIC: u16 = 0xeb9f;
const POINTER: u32 = 2;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
const TYPEDEF: u32 = 8;
const FUNCTION: u32 = 12;
/// Bytes in `struct btf_type`, and in `struct btf_member`.
const RECORD: usize = 12;
/// Anonymous structs and unions are followed this deep.
const MAX_NESTING: u32 = 8;

/// A BTF blob in this machine's byte order.
pub(crate) struct Types<'a> {
    /// Each type's record with its trailing data. Type `n` is at `n - 1`.
    records: Vec<&'a [u8]>,
    /// The structs among those.
    structs: Vec<&'a [u8]>,
    strings: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(index * 4..)?.first_chunk()?))
}

fn kind(record: &[u8]) -> Option<u32> {
    Some(word(record, 1)? >> 24 & 0x7f)
}

fn blob(types: &[u32], strings: &[u8]) -> Vec<u8> {
    let size = size_of_val(types) as u32;
    let header = [24, 0, size, size, strings.len() as u32];
    let mut blob = [MAGIC.to_ne_bytes(), [1, 0]].concat();
    blob.reserve(size_of_val(&header) + size_of_val(types) + strings.len());
    header.iter().chain(types).for_each(|word| blob.extend_from_slice(&word.to_ne_bytes()));
    blob.extend(strings);
    blob
}

impl<'a> Types<'a> {
    /// `None` if the blob is damaged or has a kind of type whose size is unknown.
    pub fn parse(blob: &'a [u8]) -> Option<Self> {
        if u16::from_ne_bytes(*blob.first_chunk()?) != MAGIC {
            return None;
        }
        let body = blob.get(word(blob, 1)? as usize..)?;
        let section =
            |index| body.get(word(blob, index)? as usize..)?.get(..word(blob, index + 1)? as usize);
        let mut rest = section(2)?;
        let (mut records, mut structs) = (Vec::new(), Vec::new());
        while !rest.is_empty() {
            let items = (word(rest, 1)? & 0xff_ffff) as usize;
            // The numbers are the values of `BTF_KIND_*`.
            let trailing = match kind(rest)? {
                2 | 7..=12 | 16 | 18 => 0,
                1 | 14 | 17 => 4,
                3 => 12,
                6 | 13 => 8 * items,
                STRUCT | UNION | 15 | 19 => 12 * items,
                _ => return None,
            };
            let (record, after) = rest.split_at_checked(RECORD + trailing)?;
            records.push(record);
            structs.extend((kind(record)? == STRUCT).then_some(record));
            rest = after;
        }
        Some(Self { records, structs, strings: section(4)? })
    }

    /// The byte offset of `field` in `struct name`.
    pub fn offset(&self, name: &str, field: &str) -> Option<u64> {
        let mut named = self.structs.iter().filter(|record| {
            self.starts(record, name) && self.name(record) == Some(name.as_bytes())
        });
        Some(named.find_map(|record| self.bit_offset(record, field, 0))? / 8)
    }

    /// A blob that has only the functions and typedefs whose names start with one of `prefixes`, under their own ids.
    /// aya needs no more to attach a program, and would take ten times as long to parse and search it all.
    pub fn only(&self, prefixes: &[&str]) -> Vec<u8> {
        let (mut types, mut strings, mut needed) =
            (Vec::with_capacity(3 * self.records.len()), vec![0], 0);
        for record in &self.records {
            let is_wanted = |kind: &u32| {
                matches!(*kind, TYPEDEF | FUNCTION)
                    && prefixes.iter().any(|prefix| self.starts(record, prefix))
            };
            match kind(record).filter(is_wanted).and_then(|kind| Some((kind, self.name(record)?))) {
                Some((kind, name)) => {
                    types.extend([strings.len() as u32, kind << 24, 0]);
                    strings.extend(name.iter().chain([&0]));
                    needed = types.len();
                }
                None => types.extend([0, POINTER << 24, 0]),
            }
        }
        blob(&types[..needed], &strings)
    }

    fn bit_offset(&self, record: &[u8], field: &str, depth: u32) -> Option<u64> {
        if !matches!(kind(record)?, STRUCT | UNION) || depth > MAX_NESTING {
            return None;
        }
        // With this flag, the top byte of a member's offset is a bitfield's width.
        let mask = if word(record, 1)? >> 31 == 1 { 0xff_ffff } else { u32::MAX };
        record.get(RECORD..)?.chunks_exact(RECORD).find_map(|member| {
            let bits = u64::from(word(member, 2)? & mask);
            match self.name(member)? {
                [] => {
                    let inner = self.records.get((word(member, 1)? as usize).checked_sub(1)?)?;
                    Some(bits + self.bit_offset(inner, field, depth + 1)?)
                }
                name => (name == field.as_bytes()).then_some(bits),
            }
        })
    }

    /// Whether its name starts so. That is much quicker to tell than where the name ends.
    fn starts(&self, record: &[u8], prefix: &str) -> bool {
        word(record, 0)
            .and_then(|at| self.strings.get(at as usize..))
            .is_some_and(|name| name.starts_with(prefix.as_bytes()))
    }

    fn name(&self, record: &[u8]) -> Option<&'a [u8]> {
        self.strings.get(word(record, 0)? as usize..)?.split(|byte| *byte == 0).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct s { int a; union { int b; }; }`, with the union 16 bytes in, and the functions `a` and `b`.
    fn sample() -> Vec<u8> {
        let int = [0, 1 << 24, 4, 32];
        let union = [0, UNION << 24 | 1, 4, 5, 1, 0];
        let outer = [1, 1 << 31 | STRUCT << 24 | 2, 24, 3, 1, 3 << 24 | 64, 0, 2, 128];
        let functions = [3, FUNCTION << 24, 0, 5, FUNCTION << 24, 0];
        blob(&[&int[..], &union, &outer, &functions].concat(), b"\0s\0a\0b\0")
    }

    #[test]
    fn a_function_that_is_kept_keeps_its_id() {
        let only = Types::parse(&sample()).unwrap().only(&["b"]);
        let types = Types::parse(&only).unwrap();
        let names = Vec::from_iter(types.records.iter().map(|record| types.name(record).unwrap()));
        assert_eq!(names, [&b""[..], b"", b"", b"", b"b"]);
    }

    #[test]
    fn finds_fields_through_anonymous_unions() {
        let blob = sample();
        let types = Types::parse(&blob).unwrap();
        assert_eq!(types.offset("s", "a"), Some(8));
        assert_eq!(types.offset("s", "b"), Some(16));
        assert_eq!(types.offset("s", "c"), None);
        assert_eq!(types.offset("a", "a"), None);
    }

    #[test]
    fn a_blob_cut_short_is_refused() {
        let blob = sample();
        assert!((0..blob.len()).all(|len| Types::parse(&blob[..len]).is_none()));
    }
}
