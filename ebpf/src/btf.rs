//! Field offsets from the kernel's BTF. Rust probes have no CO-RE.
//!
//! `aya-obj` keeps a struct's members private, and `btf-rs` is LGPL, which `deny.toml` does not allow.
//! The format is in the kernel's `Documentation/bpf/btf.rst`.

const MAGIC: u16 = 0xeb9f;
const STRUCT: u32 = 4;
const UNION: u32 = 5;
/// Bytes in `struct btf_type`, and in `struct btf_member`.
const RECORD: usize = 12;
/// Anonymous structs and unions are followed this deep.
const MAX_NESTING: u32 = 8;

/// A BTF blob in this machine's byte order.
pub(crate) struct Types<'a> {
    /// Each type's record with its trailing data. Type `n` is at `n - 1`.
    records: Vec<&'a [u8]>,
    strings: &'a [u8],
}

fn word(bytes: &[u8], index: usize) -> Option<u32> {
    Some(u32::from_ne_bytes(*bytes.get(index * 4..)?.first_chunk()?))
}

fn kind(record: &[u8]) -> Option<u32> {
    Some(word(record, 1)? >> 24 & 0x7f)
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
        let mut records = Vec::new();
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
            rest = after;
        }
        Some(Self { records, strings: section(4)? })
    }

    /// The byte offset of `field` in `struct name`.
    pub fn offset(&self, name: &str, field: &str) -> Option<u64> {
        let structs = self.records.iter().filter(|record| kind(record) == Some(STRUCT));
        let mut named = structs.filter(|record| self.name(record) == Some(name.as_bytes()));
        Some(named.find_map(|record| self.bit_offset(record, field, 0))? / 8)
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

    fn name(&self, record: &[u8]) -> Option<&'a [u8]> {
        self.strings.get(word(record, 0)? as usize..)?.split(|byte| *byte == 0).next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `struct s { int a; union { int b; }; }`, with the union 16 bytes in.
    fn blob() -> Vec<u8> {
        let strings = b"\0s\0a\0b\0";
        let int = [0, 1 << 24, 4, 32];
        let union = [0, UNION << 24 | 1, 4, 5, 1, 0];
        let outer = [1, 1 << 31 | STRUCT << 24 | 2, 24, 3, 1, 3 << 24 | 64, 0, 2, 128];
        let types = [&int[..], &union, &outer].concat();
        let size = types.len() as u32 * 4;
        let header = [24, 0, size, size, strings.len() as u32];
        let words = header.iter().chain(&types).flat_map(|word| word.to_ne_bytes());
        MAGIC.to_ne_bytes().into_iter().chain([1, 0]).chain(words).chain(*strings).collect()
    }

    #[test]
    fn finds_fields_through_anonymous_unions() {
        let blob = blob();
        let types = Types::parse(&blob).unwrap();
        assert_eq!(types.offset("s", "a"), Some(8));
        assert_eq!(types.offset("s", "b"), Some(16));
        assert_eq!(types.offset("s", "c"), None);
        assert_eq!(types.offset("a", "a"), None);
    }

    #[test]
    fn a_blob_cut_short_is_refused() {
        let blob = blob();
        assert!((0..blob.len()).all(|len| Types::parse(&blob[..len]).is_none()));
    }
}
