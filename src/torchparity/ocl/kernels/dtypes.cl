// For each real dtype: how it is stored, what it is computed in, and the conversions, which round as the CPU's do.
// A complex number is two of these.

#define BITS(dtype) JOIN(dtype, _bits)
#define VALUE(dtype) JOIN(dtype, _value)
#define LOAD(dtype) JOIN(dtype, _load)
#define STORE(dtype) JOIN(dtype, _store)
// Sixteen neighbours at once, for the dtypes that have `vectors` in dtypes.py.
#define LOAD16(dtype) JOIN(dtype, _load16)
#define STORE16(dtype) JOIN(dtype, _store16)

#define NATIVE(dtype, type) \
    typedef type dtype##_bits; \
    typedef type dtype##_value; \
    typedef type##16 dtype##_value16; \
    INLINE type dtype##_load(type bits) { return bits; } \
    INLINE type##16 dtype##_load16(global const type *in) { return vload16(0, in); }

NATIVE(i8, char) NATIVE(i16, short) NATIVE(i32, int) NATIVE(i64, long)
NATIVE(u8, uchar) NATIVE(u16, ushort) NATIVE(u32, uint) NATIVE(u64, ulong)
NATIVE(b8, uchar) NATIVE(f32, float)
#ifdef cl_khr_fp64
#pragma OPENCL EXTENSION cl_khr_fp64 : enable
NATIVE(f64, double)
#endif

// Macros, so that each source type is converted directly and no integer passes through a float.
#define i8_store(x) ((char)(int)(x))
#define i16_store(x) ((short)(int)(x))
#define i32_store(x) ((int)(x))
#define i64_store(x) ((long)(x))
#define u8_store(x) ((uchar)(long)(x))
#define u16_store(x) ((ushort)(int)(x))
#define u32_store(x) ((uint)(long)(x))
#define u64_store(x) ((ulong)(x))
#define b8_store(x) ((uchar)((x) != 0))
#define f32_store(x) ((float)(x))
#define f64_store(x) ((double)(x))

#define u8_store16(x, out) vstore16(convert_uchar16(x), 0, out)
#define u16_store16(x, out) vstore16(convert_ushort16(x), 0, out)
#define u32_store16(x, out) vstore16(convert_uint16(x), 0, out)
#define u64_store16(x, out) vstore16(convert_ulong16(x), 0, out)
#define b8_store16(x, out) vstore16(convert_uchar16(-((x) != (char)0)), 0, out)
#define f32_store16(x, out) vstore16(convert_float16(x), 0, out)
#define f64_store16(x, out) vstore16(convert_double16(x), 0, out)

#define IN_FLOAT(dtype, type) typedef type dtype##_bits; typedef float dtype##_value; typedef float16 dtype##_value16;
IN_FLOAT(f16, ushort) IN_FLOAT(bf16, ushort)

INLINE float f16_load(ushort bits) { return vload_half(0, (private const half *)&bits); }
INLINE ushort f16_store(float x) {
    ushort bits;
    vstore_half_rte(x, 0, (private half *)&bits);
    return bits;
}
INLINE float16 f16_widen16(ushort16 bits) { return vload_half16(0, (private const half *)&bits); }
INLINE ushort16 f16_narrow16(float16 x) {
    ushort16 bits;
    vstore_half16_rte(x, 0, (private half *)&bits);
    return bits;
}
#define f16_load16(in) vload_half16(0, (global const half *)(in))
#define f16_store16(x, out) vstore_half16_rte(convert_float16(x), 0, (global half *)(out))

#define ROUNDED_TO_BFLOAT(bits) (((bits) & 0x7fffffffu) > 0x7f800000u ? 0x7fc0u : ((bits) + 0x7fffu + ((bits) >> 16 & 1u)) >> 16)
INLINE float bf16_load(ushort bits) { return as_float((uint)bits << 16); }
INLINE ushort bf16_store(float x) { return ROUNDED_TO_BFLOAT(as_uint(x)); }
INLINE ushort16 bf16_narrow16(float16 x) { return convert_ushort16(ROUNDED_TO_BFLOAT(as_uint16(x))); }
INLINE float16 bf16_widen16(ushort16 bits) { return as_float16(convert_uint16(bits) << 16); }
#define bf16_load16(in) bf16_widen16(vload16(0, in))
#define bf16_store16(x, out) vstore16(bf16_narrow16(convert_float16(x)), 0, out)

// One-byte floats. Codes above `largest` are not finite. Where `nan` is 0x80 it takes the place of -0.
INLINE float widen_byte(uint bits, int fraction, int bias, uint largest, uint infinity, uint nan) {
    uint code = bits & 0x7f, exponent = code >> fraction;
    if (bits == nan || (code > largest && code != infinity)) return NAN;
    float size = code > largest ? INFINITY
        : exponent ? as_float((code << (23 - fraction)) + ((127 - bias) << 23))
        : code * as_float((128 - bias - fraction) << 23);
    return bits & 0x80 ? -size : size;
}

INLINE uchar narrow_to_byte(float x, int fraction, int bias, uint largest, uint overflow, uint nan) {
    uint size = as_uint(x) & 0x7fffffff, sign = as_uint(x) >> 24 & 0x80, shift = 23 - fraction;
    if (size > 0x7f800000) return nan | sign;
    uint code = size < (uint)(128 - bias) << 23 ? (uint)rint(fabs(x) * as_float((126 + bias + fraction) << 23))
        : (size - ((127 - bias) << 23) + (1 << (shift - 1)) - 1 + (size >> shift & 1)) >> shift;
    return code > largest ? overflow | sign : code || nan != 0x80 ? code | sign : 0;
}

#define BYTE_FLOAT(dtype, fraction, bias, largest, infinity, overflow, nan) IN_FLOAT(dtype, uchar) \
    INLINE float dtype##_load(uchar bits) { return widen_byte(bits, fraction, bias, largest, infinity, nan); } \
    INLINE uchar dtype##_store(float x) { return narrow_to_byte(x, fraction, bias, largest, overflow, nan); }

BYTE_FLOAT(e4m3, 3, 7, 0x7e, 0, E4M3_OVERFLOW, 0x7f)
BYTE_FLOAT(e5m2, 2, 15, 0x7b, 0x7c, 0x7c, 0x7f)
BYTE_FLOAT(e4m3uz, 3, 8, 0x7f, 0, 0x80, 0x80)
BYTE_FLOAT(e5m2uz, 2, 16, 0x7f, 0, 0x80, 0x80)

// A power of two, without a sign or a zero.
IN_FLOAT(e8m0, uchar)
INLINE float e8m0_load(uchar bits) { return bits == 0xff ? NAN : as_float(bits ? (uint)bits << 23 : 0x00400000u); }
INLINE uchar e8m0_store(float x) {
    uint exponent = as_uint(x) >> 23 & 0xff, fraction = as_uint(x) & 0x7fffff;
    return exponent + (exponent < 0xff && fraction >= 0x400000u + !exponent);
}

#define LANE_BY_LANE(name, To, From, convert) INLINE To##16 name(From##16 x) { \
    From in[16]; \
    To out[16]; \
    vstore16(x, 0, in); \
    for (int lane = 0; lane < 16; lane++) out[lane] = convert(in[lane]); \
    return vload16(0, out); \
}
#define BYTE_VECTORS(dtype) \
    LANE_BY_LANE(dtype##_widen16, float, uchar, dtype##_load) LANE_BY_LANE(dtype##_narrow16, uchar, float, dtype##_store)
BYTE_VECTORS(e4m3) BYTE_VECTORS(e5m2) BYTE_VECTORS(e4m3uz) BYTE_VECTORS(e5m2uz) BYTE_VECTORS(e8m0)
