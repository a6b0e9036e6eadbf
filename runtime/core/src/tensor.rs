//! Tensors on the host, and their form as safetensors bytes. Opens no file.

use std::collections::BTreeMap;

use safetensors::tensor::TensorView;
use safetensors::{Dtype, SafeTensors};

use crate::dtype::specialized;
use crate::{DType, Error, Number, Result};

/// A dense row-major tensor, held as little-endian bytes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Tensor {
    dtype: DType,
    shape: Vec<usize>,
    bytes: Vec<u8>,
}

/// One rank's tensors, by name.
pub type Tensors = BTreeMap<String, Tensor>;

impl Tensor {
    /// Wraps `bytes`, which must be exactly as long as the type requires.
    pub fn new(dtype: DType, shape: Vec<usize>, bytes: Vec<u8>) -> Result<Self> {
        let wanted = shape.iter().try_fold(dtype.size(), |bytes, &size| bytes.checked_mul(size));
        if wanted != Some(bytes.len()) {
            return Err(Error::Input(format!("{} bytes are no {dtype}{shape:?}", bytes.len())));
        }
        Ok(Self { dtype, shape, bytes })
    }

    /// Casts `element(i)` to `dtype` for each row-major position `i`.
    pub fn from_fn(
        dtype: DType,
        shape: &[usize],
        mut element: impl FnMut(usize) -> Number,
    ) -> Self {
        let len = shape.iter().product();
        let mut bytes = vec![0; len * dtype.size()];
        specialized!(dtype, {
            (0..len).for_each(|index| dtype.store(&mut bytes, index, dtype.word(element(index))))
        });
        Self { dtype, shape: shape.to_vec(), bytes }
    }

    /// The type of the elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// The elements as they lie in memory.
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The elements in row-major order, exactly. A `u64` above `i64::MAX` wraps.
    pub fn numbers(&self) -> impl ExactSizeIterator<Item = Number> {
        (0..self.bytes.len() / self.dtype.size()).map(|index| {
            let word = self.dtype.load(&self.bytes, index);
            match self.dtype.is_float() {
                true => Number::Float(f64::from_bits(word)),
                false => Number::Int(word as i64),
            }
        })
    }
}

/// Reads the content of a safetensors file. A complex tensor gets a last dimension for its parts.
pub fn from_safetensors(bytes: &[u8]) -> Result<Tensors> {
    let file = SafeTensors::deserialize(bytes)
        .map_err(|error| Error::Input(format!("not a safetensors file: {error}")))?;
    let read = |(name, view): (&str, TensorView)| {
        if view.dtype() == Dtype::C64 {
            let pairs = Tensor::new(DType::F32, [view.shape(), &[2]].concat(), view.data().into());
            return Ok((name.to_owned(), pairs?));
        }
        let dtype = DType::ALL.into_iter().find(|&dtype| stored_as(dtype) == view.dtype());
        let dtype = dtype.ok_or_else(|| {
            Error::Input(format!("tensor `{name}` has the unsupported dtype {}", view.dtype()))
        })?;
        Ok((name.to_owned(), Tensor::new(dtype, view.shape().to_vec(), view.data().to_vec())?))
    };
    file.iter().map(read).collect()
}

/// Makes the content of a safetensors file.
pub fn to_safetensors(tensors: &Tensors) -> Result<Vec<u8>> {
    let views = tensors.iter().map(|(name, Tensor { dtype, shape, bytes })| {
        Ok((name, TensorView::new(stored_as(*dtype), shape.clone(), bytes)?))
    });
    views
        .collect::<std::result::Result<Vec<_>, _>>()
        .and_then(|views| safetensors::serialize(views, None))
        .map_err(|error| Error::Failed(format!("cannot write safetensors: {error}")))
}

fn stored_as(dtype: DType) -> Dtype {
    match dtype {
        DType::F64 => Dtype::F64,
        DType::F32 => Dtype::F32,
        DType::F16 => Dtype::F16,
        DType::BF16 => Dtype::BF16,
        DType::F8E4M3 => Dtype::F8_E4M3,
        DType::F8E5M2 => Dtype::F8_E5M2,
        DType::I64 => Dtype::I64,
        DType::I32 => Dtype::I32,
        DType::I16 => Dtype::I16,
        DType::I8 => Dtype::I8,
        DType::U64 => Dtype::U64,
        DType::U32 => Dtype::U32,
        DType::U16 => Dtype::U16,
        DType::U8 => Dtype::U8,
        DType::Bool => Dtype::BOOL,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_dtype_survives_a_file() {
        let count = |dtype| Tensor::from_fn(dtype, &[2, 3], |index| Number::Int(index as i64));
        let mut tensors = Tensors::from(DType::ALL.map(|dtype| (dtype.to_string(), count(dtype))));
        tensors.insert("empty".into(), Tensor::new(DType::F32, vec![0, 4], vec![]).unwrap());
        assert_eq!(from_safetensors(&to_safetensors(&tensors).unwrap()).unwrap(), tensors);
        assert_eq!(tensors["bf16"].numbers().last(), Some(Number::Float(5.0)));
        assert_eq!(tensors["bool"].bytes(), [0, 1, 1, 1, 1, 1]);
    }
}
