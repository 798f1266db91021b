#include "agent/base/json.hpp"

#include <gtest/gtest.h>

#include "probes/measurement.hpp"

namespace gpuproof {

TEST(Json, NumberThatIsNotFiniteIsNullAndComesBackAsNan) {
  const std::string text = json_text(Metrics{{"csum", HUGE_VAL}, {"n", 3}});
  EXPECT_EQ(text, R"({"csum":null,"n":3})");
  Metrics metrics;
  decode(parse_json(text), metrics);
  EXPECT_TRUE(std::isnan(metrics.at("csum")));
}

TEST(Json, EveryByteIsWrittenAsTheLibraryWritesIt) {
  for (int byte = 0; byte < 256; ++byte) {
    const std::string text{'[', static_cast<char>(byte)};
    EXPECT_EQ(json_text(std::vector{text, text}), dump(Json::array({text, text})));
  }
}

TEST(Json, NumbersComeBackExactly) {
  for (const double number : {0.1, 1e-7, 981440890.5, 85017493504.0, 1e300, -2.5})
    EXPECT_EQ(parse_json(json_text(number)).get<double>(), number);
  EXPECT_EQ(json_text(std::vector{85017493504.0, -0.0}), "[85017493504,0]");
}

TEST(Json, AbsentMembersAreNullOrLeftOut) {
  EXPECT_EQ(json_text(CudaStart{}), R"({"library":"","version":0,"fault":null,"devices":[]})");
  EXPECT_EQ(json_text<Absent::omitted>(CudaStart{}), R"({"library":"","version":0,"devices":[]})");
}

struct WithDefaults {
  Fault fault{.call = "cuInit", .code = 3};
  std::vector<int> retries{1};
  double ratio = 1;
};
BOOST_DESCRIBE_STRUCT(WithDefaults, (), (fault, retries, ratio))

TEST(Json, ChangesLeaveOutOnlyWhatTheReaderHasAlready) {
  EXPECT_EQ(json_changes(Measurement{.mismatches = 1}), R"({"mismatches":1})");
  EXPECT_EQ(json_changes(WithDefaults{}), R"({"fault":{},"retries":[1]})");
  for (const WithDefaults& sent : {WithDefaults{.fault = {}, .retries = {}, .ratio = 0}, WithDefaults{.ratio = NAN}}) {
    WithDefaults received;
    decode(parse_json(json_changes(sent)), received);
    EXPECT_EQ(json_text(received), json_text(sent));
  }
}

TEST(Json, WrongTypeNamesTheMember) {
  Device device;
  try {
    decode(parse_json(R"({"sm": 4294967296})"), device);
    FAIL();
  } catch (const BadInput& error) {
    EXPECT_STREQ(error.what(), "sm must be a whole number in range");
  }
}

TEST(Json, DepthIsLimitedButBracketsInStringsDoNotCount) {
  EXPECT_NO_THROW(parse_json(std::string(32, '[') + std::string(32, ']')));
  EXPECT_THROW(parse_json(std::string(33, '[') + std::string(33, ']')), TooDeep);
  EXPECT_NO_THROW(parse_json("\"\\\"" + std::string(99, '[') + "\""));
}

}  // namespace gpuproof
