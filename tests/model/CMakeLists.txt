quire_test(model_test SOURCES model_shape_test.cc LIBRARIES quire::model)
