//! Enums that users choose from by name, in options and in rule files.

/// Defines an enum along with the name and the help of each variant, so that serde, the command
/// line and the language server all read one list.
macro_rules! keywords {
    ($(#[$meta:meta])* $visibility:vis enum $Enum:ident {
        $(#[doc = $about:literal] $(#[$default:ident])? $Variant:ident = $name:literal,)*
    }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Deserialize, serde::Serialize)]
        $visibility enum $Enum {
            $(#[doc = $about] $(#[$default])? #[serde(rename = $name)] $Variant,)*
        }

        impl $Enum {
            pub(crate) const ALL: [Self; [$($name),*].len()] = [$(Self::$Variant),*];

            pub(crate) fn name(self) -> &'static str {
                [$($name),*][self as usize]
            }

            pub(crate) fn about(self) -> &'static str {
                [$($about),*][self as usize].trim()
            }
        }
    };
}
