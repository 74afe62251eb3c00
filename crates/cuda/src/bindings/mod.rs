//! The parts of NVIDIA's C interfaces that we use, under their own names.
//!
//! Each function is looked up separately, so a library that lacks some is still used for the rest.
//! Enums are integers, since their values differ between versions. A test compiles all of these
//! declarations against NVIDIA's headers.
#![allow(unsafe_code, non_camel_case_types, non_snake_case, non_upper_case_globals)]

use std::ffi::{CStr, c_char, c_int, c_void};

use overdub_core::{Error, ErrorKind, Result};

/// Declares one library's types, constants and functions. Those after `newer` are missing from old versions.
/// A function returns the library's `status`, unless it says otherwise.
macro_rules! interface {
    (
        status $status:ident;
        types $types:tt
        constants $constants:tt
        functions { $($usual:tt)* }
        newer { $($newer:tt)* }
    ) => {
        interface!(types $types constants $constants);
        interface!(@functions $status; $($usual)* $($newer)*);
        interface!(@lacking $($usual)*);
    };
    (
        types { $($alias:ident = $type:ty;)* }
        constants { $($constant:ident: $kind:ty = $value:literal;)* }
    ) => {
        $(pub(crate) type $alias = $type;)*
        $(pub(crate) const $constant: $kind = $value;)*

        #[cfg(test)]
        pub(super) const TYPES: &[(&str, usize, &str)] =
            &[$((stringify!($alias), size_of::<$type>(), stringify!($type))),*];
        #[cfg(test)]
        pub(super) const CONSTANTS: &[(&str, i64)] = &[$((stringify!($constant), $value)),*];
    };
    (@functions $status:ident; $($name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        pub(crate) struct Functions {
            $(pub(crate) $name: super::Symbol<
                unsafe extern "C" fn($($argument: $type),*) -> interface!(@result $status $($result)?)
            >,)*
        }

        impl Functions {
            /// # Safety
            /// `library` must be the one that is declared here, and must stay open while its
            /// functions are used.
            pub(crate) unsafe fn bind(library: &libloading::Library) -> Self {
                // SAFETY: Each function is declared with the type that the library's header gives
                // it.
                unsafe { Self { $($name: super::Symbol::find(library, stringify!($name)),)* } }
            }
        }

        #[cfg(test)]
        pub(super) const FUNCTIONS: &[(&str, &[&str], &str)] = &[$(
            (stringify!($name), &[$(stringify!($type)),*], [$(stringify!($result),)? stringify!($status)][0])
        ),*];
    };
    (@lacking $($name:ident $arguments:tt $(-> $result:ty)?;)*) => {
        impl Functions {
            /// Returns the functions that every version should have, but that this library lacks.
            pub(crate) fn lacking(&self) -> Vec<&'static str> {
                let all = [$((stringify!($name), self.$name.is_present())),*];
                all.into_iter().filter(|(_, is_present)| !is_present).map(|(name, _)| name).collect()
            }
        }
    };
    (@result $status:ident) => { $status };
    (@result $status:ident $result:ty) => { $result };
}

/// Calls a function if it is there, and turns its status into a `Result`.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),* $(,)?)) => {
        match $api.$name.get() {
            Ok(function) => $api.check(stringify!($name), function($($argument),*)),
            Err(error) => Err(error),
        }
    };
}

pub(crate) use call;

pub(crate) mod cublas;
pub(crate) mod cublaslt;
pub(crate) mod cuda;
pub(crate) mod cudnn;
pub(crate) mod cudnn_graph;
#[cfg(test)]
pub(crate) mod headers;
pub(crate) mod nccl;
pub(crate) mod nvrtc;

/// A function that a library may lack.
#[derive(Clone, Copy)]
pub(crate) struct Symbol<F> {
    pub(crate) name: &'static str,
    function: Option<F>,
}

impl<F: Copy> Symbol<F> {
    /// # Safety
    /// `F` must be the type of the function `name`.
    unsafe fn find(library: &libloading::Library, name: &'static str) -> Self {
        // SAFETY: The caller vouches for the type.
        Self { name, function: unsafe { library.get::<F>(name) }.ok().map(|symbol| *symbol) }
    }

    pub(crate) fn is_present(&self) -> bool {
        self.function.is_some()
    }

    pub(crate) fn get(&self) -> Result<F> {
        let lacking = || Error::new(ErrorKind::Unsupported, format!("it lacks {}", self.name));
        self.function.ok_or_else(lacking)
    }
}

/// A pointer to one of a library's own objects.
#[derive(Clone, Copy, Debug, Default)]
#[repr(transparent)]
pub(crate) struct Handle(*mut c_void);

// SAFETY: The pointer is never dereferenced here, and none of these objects belongs to a thread.
// Those that two threads may not use at once are kept in a mutex.
unsafe impl Send for Handle {}
// SAFETY: As above.
unsafe impl Sync for Handle {}

/// One of a library's objects, which is destroyed when this is dropped.
pub(crate) struct Owned {
    pub(crate) handle: Handle,
    destroy: Destructor,
}

type Destructor = unsafe extern "C" fn(Handle) -> c_int;

impl Owned {
    /// # Safety
    /// `create` must write the handle of a new object, of the kind that `destroy` takes.
    pub(crate) unsafe fn new(
        destroy: Symbol<Destructor>,
        create: impl FnOnce(*mut Handle) -> Result<()>,
    ) -> Result<Self> {
        let destroy = destroy.get()?;
        Ok(Self { handle: output(create)?, destroy })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: `destroy` is the destructor for this kind of object.
        unsafe { (self.destroy)(self.handle) };
    }
}

/// Calls `call` with an out-pointer, and returns the value that it wrote there.
pub(crate) fn output<T: Default>(call: impl FnOnce(*mut T) -> Result<()>) -> Result<T> {
    let mut value = T::default();
    call(&raw mut value).map(|()| value)
}

/// The text in a buffer, up to its first zero.
pub(crate) fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}

/// The error of a call, with the status's name if there is one.
///
/// # Safety
/// `name` must be null or a C string.
unsafe fn failure(kind: ErrorKind, function: &str, status: i32, name: *const c_char) -> Error {
    // SAFETY: The caller guarantees that `name` is null or a C string.
    let name = (!name.is_null()).then(|| unsafe { CStr::from_ptr(name) }.to_string_lossy());
    let name = name.unwrap_or_else(|| format!("status {status}").into());
    Error::new(kind, format!("{function} gave {name}"))
}
