//! The types and constants of cuDNN's graph API, from `cudnn_graph.h`. Its functions are declared
//! with the rest of cuDNN's.

use std::ffi::c_int;

use super::Handle;
use super::cudnn::cudnnDataType_t;

interface! {
    types {
        cudnnBackendDescriptorType_t = c_int;
        cudnnBackendAttributeType_t = c_int;
        cudnnBackendAttributeName_t = c_int;
        cudnnPointwiseMode_t = c_int;
        cudnnReduceTensorOp_t = c_int;
        cudnnBackendHeurMode_t = c_int;
        cudnnBackendNumericalNote_t = c_int;
        cudnnBackendBehaviorNote_t = c_int;
        cudnnBackendDescriptor_t = Handle;
    }
    constants {
        CUDNN_DATA_INT32: cudnnDataType_t = 4;
        CUDNN_DATA_BOOLEAN: cudnnDataType_t = 11;

        CUDNN_BACKEND_TENSOR_DESCRIPTOR: cudnnBackendDescriptorType_t = 17;
        CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR: cudnnBackendDescriptorType_t = 1;
        CUDNN_BACKEND_MATMUL_DESCRIPTOR: cudnnBackendDescriptorType_t = 18;
        CUDNN_BACKEND_POINTWISE_DESCRIPTOR: cudnnBackendDescriptorType_t = 0;
        CUDNN_BACKEND_REDUCTION_DESCRIPTOR: cudnnBackendDescriptorType_t = 21;
        CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR: cudnnBackendDescriptorType_t = 10;
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR: cudnnBackendDescriptorType_t = 12;
        CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR: cudnnBackendDescriptorType_t = 11;
        CUDNN_BACKEND_OPERATION_MATMUL_DESCRIPTOR: cudnnBackendDescriptorType_t = 19;
        CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR: cudnnBackendDescriptorType_t = 13;
        CUDNN_BACKEND_OPERATION_REDUCTION_DESCRIPTOR: cudnnBackendDescriptorType_t = 22;
        CUDNN_BACKEND_OPERATION_RESHAPE_DESCRIPTOR: cudnnBackendDescriptorType_t = 31;
        CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR: cudnnBackendDescriptorType_t = 15;
        CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR: cudnnBackendDescriptorType_t = 4;
        CUDNN_BACKEND_ENGINECFG_DESCRIPTOR: cudnnBackendDescriptorType_t = 3;
        CUDNN_BACKEND_ENGINE_DESCRIPTOR: cudnnBackendDescriptorType_t = 2;
        CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR: cudnnBackendDescriptorType_t = 5;
        CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR: cudnnBackendDescriptorType_t = 16;

        CUDNN_TYPE_HANDLE: cudnnBackendAttributeType_t = 0;
        CUDNN_TYPE_DATA_TYPE: cudnnBackendAttributeType_t = 1;
        CUDNN_TYPE_BOOLEAN: cudnnBackendAttributeType_t = 2;
        CUDNN_TYPE_INT64: cudnnBackendAttributeType_t = 3;
        CUDNN_TYPE_FLOAT: cudnnBackendAttributeType_t = 4;
        CUDNN_TYPE_VOID_PTR: cudnnBackendAttributeType_t = 6;
        CUDNN_TYPE_CONVOLUTION_MODE: cudnnBackendAttributeType_t = 7;
        CUDNN_TYPE_HEUR_MODE: cudnnBackendAttributeType_t = 8;
        CUDNN_TYPE_NAN_PROPOGATION: cudnnBackendAttributeType_t = 10;
        CUDNN_TYPE_NUMERICAL_NOTE: cudnnBackendAttributeType_t = 11;
        CUDNN_TYPE_BEHAVIOR_NOTE: cudnnBackendAttributeType_t = 19;
        CUDNN_TYPE_POINTWISE_MODE: cudnnBackendAttributeType_t = 14;
        CUDNN_TYPE_REDUCTION_OPERATOR_TYPE: cudnnBackendAttributeType_t = 18;
        CUDNN_TYPE_BACKEND_DESCRIPTOR: cudnnBackendAttributeType_t = 15;

        CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT: cudnnBackendAttributeName_t = 900;
        CUDNN_ATTR_TENSOR_DATA_TYPE: cudnnBackendAttributeName_t = 901;
        CUDNN_ATTR_TENSOR_DIMENSIONS: cudnnBackendAttributeName_t = 902;
        CUDNN_ATTR_TENSOR_STRIDES: cudnnBackendAttributeName_t = 903;
        CUDNN_ATTR_TENSOR_UNIQUE_ID: cudnnBackendAttributeName_t = 906;
        CUDNN_ATTR_TENSOR_IS_VIRTUAL: cudnnBackendAttributeName_t = 907;
        CUDNN_ATTR_TENSOR_IS_BY_VALUE: cudnnBackendAttributeName_t = 908;

        CUDNN_ATTR_CONVOLUTION_COMP_TYPE: cudnnBackendAttributeName_t = 100;
        CUDNN_ATTR_CONVOLUTION_CONV_MODE: cudnnBackendAttributeName_t = 101;
        CUDNN_ATTR_CONVOLUTION_DILATIONS: cudnnBackendAttributeName_t = 102;
        CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES: cudnnBackendAttributeName_t = 103;
        CUDNN_ATTR_CONVOLUTION_POST_PADDINGS: cudnnBackendAttributeName_t = 104;
        CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS: cudnnBackendAttributeName_t = 105;
        CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS: cudnnBackendAttributeName_t = 106;

        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA: cudnnBackendAttributeName_t = 700;
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA: cudnnBackendAttributeName_t = 701;
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC: cudnnBackendAttributeName_t = 702;
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X: cudnnBackendAttributeName_t = 704;
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W: cudnnBackendAttributeName_t = 703;
        CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y: cudnnBackendAttributeName_t = 705;

        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA: cudnnBackendAttributeName_t = 706;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA: cudnnBackendAttributeName_t = 707;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC: cudnnBackendAttributeName_t = 708;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX: cudnnBackendAttributeName_t = 710;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W: cudnnBackendAttributeName_t = 709;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY: cudnnBackendAttributeName_t = 711;

        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA: cudnnBackendAttributeName_t = 712;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA: cudnnBackendAttributeName_t = 713;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC: cudnnBackendAttributeName_t = 714;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X: cudnnBackendAttributeName_t = 716;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW: cudnnBackendAttributeName_t = 715;
        CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY: cudnnBackendAttributeName_t = 717;

        CUDNN_ATTR_MATMUL_COMP_TYPE: cudnnBackendAttributeName_t = 1500;

        CUDNN_ATTR_OPERATION_MATMUL_DESC: cudnnBackendAttributeName_t = 1523;
        CUDNN_ATTR_OPERATION_MATMUL_ADESC: cudnnBackendAttributeName_t = 1520;
        CUDNN_ATTR_OPERATION_MATMUL_BDESC: cudnnBackendAttributeName_t = 1521;
        CUDNN_ATTR_OPERATION_MATMUL_CDESC: cudnnBackendAttributeName_t = 1522;

        CUDNN_ATTR_POINTWISE_MODE: cudnnBackendAttributeName_t = 0;
        CUDNN_ATTR_POINTWISE_MATH_PREC: cudnnBackendAttributeName_t = 1;
        CUDNN_ATTR_POINTWISE_NAN_PROPAGATION: cudnnBackendAttributeName_t = 2;
        CUDNN_ATTR_POINTWISE_AXIS: cudnnBackendAttributeName_t = 9;

        CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR: cudnnBackendAttributeName_t = 750;
        CUDNN_ATTR_OPERATION_POINTWISE_XDESC: cudnnBackendAttributeName_t = 751;
        CUDNN_ATTR_OPERATION_POINTWISE_BDESC: cudnnBackendAttributeName_t = 752;
        CUDNN_ATTR_OPERATION_POINTWISE_TDESC: cudnnBackendAttributeName_t = 758;
        CUDNN_ATTR_OPERATION_POINTWISE_YDESC: cudnnBackendAttributeName_t = 753;

        CUDNN_ATTR_REDUCTION_OPERATOR: cudnnBackendAttributeName_t = 1600;
        CUDNN_ATTR_REDUCTION_COMP_TYPE: cudnnBackendAttributeName_t = 1601;

        CUDNN_ATTR_OPERATION_REDUCTION_DESC: cudnnBackendAttributeName_t = 1612;
        CUDNN_ATTR_OPERATION_REDUCTION_XDESC: cudnnBackendAttributeName_t = 1610;
        CUDNN_ATTR_OPERATION_REDUCTION_YDESC: cudnnBackendAttributeName_t = 1611;

        CUDNN_ATTR_OPERATION_RESHAPE_XDESC: cudnnBackendAttributeName_t = 2200;
        CUDNN_ATTR_OPERATION_RESHAPE_YDESC: cudnnBackendAttributeName_t = 2201;

        CUDNN_ATTR_OPERATIONGRAPH_HANDLE: cudnnBackendAttributeName_t = 800;
        CUDNN_ATTR_OPERATIONGRAPH_OPS: cudnnBackendAttributeName_t = 801;

        CUDNN_ATTR_ENGINEHEUR_MODE: cudnnBackendAttributeName_t = 200;
        CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH: cudnnBackendAttributeName_t = 201;
        CUDNN_ATTR_ENGINEHEUR_RESULTS: cudnnBackendAttributeName_t = 202;

        CUDNN_ATTR_ENGINECFG_ENGINE: cudnnBackendAttributeName_t = 300;

        CUDNN_ATTR_ENGINE_NUMERICAL_NOTE: cudnnBackendAttributeName_t = 1303;
        CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE: cudnnBackendAttributeName_t = 1305;

        CUDNN_ATTR_EXECUTION_PLAN_HANDLE: cudnnBackendAttributeName_t = 400;
        CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG: cudnnBackendAttributeName_t = 401;
        CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE: cudnnBackendAttributeName_t = 402;

        CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS: cudnnBackendAttributeName_t = 1000;
        CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS: cudnnBackendAttributeName_t = 1001;
        CUDNN_ATTR_VARIANT_PACK_WORKSPACE: cudnnBackendAttributeName_t = 1003;

        CUDNN_POINTWISE_ADD: cudnnPointwiseMode_t = 0;
        CUDNN_POINTWISE_SUB: cudnnPointwiseMode_t = 9;
        CUDNN_POINTWISE_MUL: cudnnPointwiseMode_t = 1;
        CUDNN_POINTWISE_DIV: cudnnPointwiseMode_t = 6;
        CUDNN_POINTWISE_EXP: cudnnPointwiseMode_t = 13;
        CUDNN_POINTWISE_LOG: cudnnPointwiseMode_t = 15;
        CUDNN_POINTWISE_IDENTITY: cudnnPointwiseMode_t = 21;
        CUDNN_POINTWISE_CMP_GE: cudnnPointwiseMode_t = 303;
        CUDNN_POINTWISE_GEN_INDEX: cudnnPointwiseMode_t = 501;
        CUDNN_POINTWISE_BINARY_SELECT: cudnnPointwiseMode_t = 601;
        CUDNN_POINTWISE_RELU_FWD: cudnnPointwiseMode_t = 100;
        CUDNN_POINTWISE_SIGMOID_FWD: cudnnPointwiseMode_t = 102;
        CUDNN_POINTWISE_SWISH_FWD: cudnnPointwiseMode_t = 106;
        CUDNN_POINTWISE_GELU_FWD: cudnnPointwiseMode_t = 104;
        CUDNN_POINTWISE_GELU_APPROX_TANH_FWD: cudnnPointwiseMode_t = 107;

        CUDNN_REDUCE_TENSOR_ADD: cudnnReduceTensorOp_t = 0;
        CUDNN_REDUCE_TENSOR_MAX: cudnnReduceTensorOp_t = 3;

        CUDNN_HEUR_MODE_A: cudnnBackendHeurMode_t = 3;

        CUDNN_NUMERICAL_NOTE_TENSOR_CORE: cudnnBackendNumericalNote_t = 0;
        CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS: cudnnBackendNumericalNote_t = 1;
        CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION: cudnnBackendNumericalNote_t = 2;
        CUDNN_NUMERICAL_NOTE_FFT: cudnnBackendNumericalNote_t = 3;
        CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC: cudnnBackendNumericalNote_t = 4;
        CUDNN_NUMERICAL_NOTE_WINOGRAD: cudnnBackendNumericalNote_t = 5;

        CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION: cudnnBackendBehaviorNote_t = 0;
    }
}
