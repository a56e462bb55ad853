//! The names of enum values in JSON and in text.

pub trait Named: TryFrom<i32> + Copy {
    /// The value's name in lower case, without its prefix: `CAUSE_GAVE_UP` is `gave_up`.
    fn word(self) -> String;
}

macro_rules! named {
    ($($kind:ident),*) => {$(
        impl Named for crate::v1::$kind {
            fn word(self) -> String {
                self.as_str_name().split_once('_').unwrap_or_default().1.to_lowercase()
            }
        }
    )*};
}
named!(Cause, Kind, Mechanism, Outcome, Phase, Source, Stage, State, Use);

/// Serialises an enum field as its name, and an unspecified or unknown value as null.
pub fn by_name<E: Named, S: serde::Serializer>(value: &i32, output: S) -> Result<S::Ok, S::Error> {
    match E::try_from(*value) {
        Ok(known) if *value != 0 => output.serialize_some(&known.word()),
        _ => output.serialize_none(),
    }
}
